"""Reduces the rounds to speeds and ratios."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from statistics import median
from typing import Any

from ..core.stats import SpeculationStats, StepTimes
from .contenders import TimedAnswer
from .rounds import Round
from .workload import Case

Spread = dict[str, float]


def spread(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return {"median": median(known), "min": min(known), "max": max(known)} if known else None


def _per_second(num_tokens: int, seconds: float) -> float | None:
    return num_tokens / seconds if num_tokens > 0 and seconds else None


def _rates(rounds: list[Round], picked: list[int], one_at_a_time: bool) -> dict[str, list[float | None]]:
    """Tokens/s of each kind in each round, over the picked cases.

    Requests that overlap wait for each other, so there is then no prefill speed, and no total for a part of them.
    """
    rates: dict[str, list[float | None]] = {"decode": [], "prefill": [], "total": []}
    for result in rounds:
        answers = [result.answers[index] for index in picked]
        num_tokens, num_read = sum(a.num_tokens for a in answers), sum(a.num_prompt_tokens for a in answers)
        decode_s, prefill_s = sum(a.decode_s for a in answers), sum(a.first_token_s for a in answers)
        own_s = decode_s + prefill_s if one_at_a_time else 0
        rates["decode"].append(_per_second(num_tokens - len(answers), decode_s))
        rates["prefill"].append(_per_second(num_read, prefill_s) if one_at_a_time else None)
        rates["total"].append(_per_second(num_tokens, result.wall_s if answers == result.answers else own_s))
    return rates


def profile(times: StepTimes) -> dict[str, float] | None:
    """The mean decoding step: its milliseconds by where they go, its requests, and the tokens that it emits."""
    if not times.num_steps:
        return None
    totals = {name.removesuffix("_s"): 1000 * value for name, value in asdict(times).items() if name.endswith("_s")}
    totals |= {"step": 1000 * times.total_s, "requests": times.num_sequences, "tokens": times.num_tokens}
    return {name: total / times.num_steps for name, total in totals.items()}


def acceptance(answers: list[TimedAnswer]) -> dict[str, Any]:
    """Of proposed tokens: by source, and by adapter and source."""

    def by_source(own: Iterable[TimedAnswer]) -> dict[str, Any]:
        total = sum((answer.speculation for answer in own), SpeculationStats()).by_source
        return {name: {**asdict(total[name]), "acceptance_rate": total[name].acceptance_rate} for name in sorted(total)}

    adapters = sorted({answer.adapter for answer in answers})
    by_adapter = {name: by_source(answer for answer in answers if answer.adapter == name) for name in adapters}
    return {"by_source": by_source(answers), "by_adapter": by_adapter}


def summarize(
    results: dict[str, list[Round]], cases: list[Case], pairs: list[tuple[str, str]], concurrency: int
) -> dict[str, Any]:
    """Each pair names a contender and the one that it is measured against."""

    def answers_of(name: str, picked: list[int]) -> list[TimedAnswer]:
        return [result.answers[index] for result in results[name] for index in picked]

    def speeds(name: str, picked: list[int]) -> dict[str, Any]:
        answers = answers_of(name, picked)
        speculation = sum((answer.speculation for answer in answers), SpeculationStats())
        rates = _rates(results[name], picked, concurrency == 1)
        return {
            **{f"{kind}_tokens_per_s": spread(values) for kind, values in rates.items()},
            "first_token_s": spread(answer.first_token_s for answer in answers),
            "acceptance_rate": speculation.acceptance_rate,
            "system_efficiency": speculation.system_efficiency,
        }

    def ratios(pair: tuple[str, str], picked: list[int]) -> dict[str, Any]:
        """Round by round, since only speeds from the same minutes can be compared."""
        own, other = (_rates(results[name], picked, concurrency == 1) for name in pair)
        same = [a.text == b.text for a, b in zip(*(answers_of(name, picked) for name in pair), strict=True)]
        return {
            **{k: spread(a / b if a and b else None for a, b in zip(own[k], other[k], strict=True)) for k in own},
            "same_text": sum(same) / len(same),
        }

    def with_tasks(describe: Callable[[Any, list[int]], dict[str, Any]], subject: Any) -> dict[str, Any]:
        tasks = {case.task: [i for i, other in enumerate(cases) if other.task == case.task] for case in cases}
        by_task = {task: describe(subject, picked) for task, picked in tasks.items()}
        return {**describe(subject, list(range(len(cases)))), "by_task": by_task}

    return {
        "speeds": {name: with_tasks(speeds, name) for name in results},
        "ratios": {" / ".join(pair): with_tasks(ratios, pair) for pair in pairs},
        "acceptance": {name: acceptance(answers_of(name, list(range(len(cases))))) for name in results},
        "step_ms": {
            name: parts
            for name, rounds in results.items()
            if (parts := profile(sum((result.step_times for result in rounds), StepTimes())))
        },
    }
