"""Turns the rounds into a table, and into JSON."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from ..core.stats import SpeculationStats
from ..model.host import usable_cores
from .contenders import Answer
from .rounds import Round
from .workload import Case

FORMAT_VERSION = 1


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = facts.get("model name") or platform.machine()
    family = f" (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else ""
    return f"{name}{family}, {usable_cores()} cores"


def _decode_rate(answers: Sequence[Answer]) -> float | None:
    num_tokens, seconds = sum(a.num_tokens - 1 for a in answers), sum(a.decode_s for a in answers)
    return num_tokens / seconds if num_tokens > 0 and seconds else None


def _total_rate(result: Round) -> float:
    return sum(answer.num_tokens for answer in result.answers) / result.wall_s


def _spread(values: Sequence[float | None]) -> dict[str, float] | None:
    known = [value for value in values if value is not None]
    return {"median": median(known), "min": min(known), "max": max(known)} if known else None


def _ratios(rate: Callable[[Round], float | None], own: list[Round], other: list[Round]) -> dict[str, float] | None:
    """Round by round, since only speeds from the same minutes can be compared."""
    pairs = [(rate(a), rate(b)) for a, b in zip(own, other, strict=True)]
    return _spread([a / b if a and b else None for a, b in pairs])


def summarize(results: dict[str, list[Round]], cases: list[Case], baselines: dict[str, str]) -> dict[str, Any]:
    """`baselines` names, for some contenders, the one that they are measured against."""

    def decode_rate(task: str | None) -> Callable[[Round], float | None]:
        return lambda r: _decode_rate(
            [a for a, case in zip(r.answers, cases, strict=True) if task in (None, case.task)]
        )

    summary: dict[str, Any] = {}
    for name, rounds in results.items():
        answers = [answer for result in rounds for answer in result.answers]
        speculation = sum((answer.speculation for answer in answers), SpeculationStats())
        summary[name] = {
            "decode_tokens_per_s": _spread([decode_rate(None)(result) for result in rounds]),
            "total_tokens_per_s": _spread([_total_rate(result) for result in rounds]),
            "first_token_s": _spread([answer.first_token_s for answer in answers]),
            "acceptance_rate": speculation.acceptance_rate,
            "system_efficiency": speculation.system_efficiency,
        }
        if name in baselines:
            other = results[baselines[name]]
            texts = [answer.text for result in other for answer in result.answers]
            tasks = dict.fromkeys(case.task for case in cases)
            summary[name]["against"] = {
                "name": baselines[name],
                "decode": _ratios(decode_rate(None), rounds, other),
                "total": _ratios(_total_rate, rounds, other),
                "decode_by_task": {task: _ratios(decode_rate(task), rounds, other) for task in tasks},
                "same_text": sum(a.text == text for a, text in zip(answers, texts, strict=True)) / len(answers),
            }
    return summary


def to_json(
    settings: dict[str, Any], cases: list[Case], results: dict[str, list[Round]], summary: dict[str, Any]
) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "processor": processor(),
        "settings": settings,
        "cases": [asdict(case) for case in cases],
        "rounds": {name: [asdict(result) for result in rounds] for name, rounds in results.items()},
        "summary": summary,
    }


def _align(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def to_table(summary: dict[str, Any]) -> str:
    def middle(spread: dict[str, float] | None) -> str:
        return "-" if spread is None else f"{spread['median']:.2f}"

    def share(value: float | None) -> str:
        return "-" if value is None else f"{value:.0%}"

    def ratio(spread: dict[str, float] | None) -> str:
        return "-" if spread is None else f"{spread['median']:.2f}x ({spread['min']:.2f} to {spread['max']:.2f})"

    speeds = [["", "decode tokens/s", "total tokens/s", "first token, s", "acceptance", "efficiency"]]
    for name, row in summary.items():
        figures = [middle(row[key]) for key in ("decode_tokens_per_s", "total_tokens_per_s", "first_token_s")]
        speeds.append([name, *figures, share(row["acceptance_rate"]), share(row["system_efficiency"])])
    pairs = {f"{name} / {row['against']['name']}": row["against"] for name, row in summary.items() if "against" in row}
    if not pairs:
        return _align(speeds)
    ratios = [["median (range)", *pairs], ["decode", *(ratio(pair["decode"]) for pair in pairs.values())]]
    for task in next(iter(pairs.values()))["decode_by_task"]:
        ratios.append([f"  {task}", *(ratio(pair["decode_by_task"][task]) for pair in pairs.values())])
    ratios.append(["total", *(ratio(pair["total"]) for pair in pairs.values())])
    ratios.append(["same text", *(share(pair["same_text"]) for pair in pairs.values())])
    return f"{_align(speeds)}\n\n{_align(ratios)}"
