"""Formats a benchmark's results as tables for the terminal and as a JSON file."""

import json
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..model.host import processor_facts, usable_cores
from .summary import Spread

FORMAT_VERSION = 1

Columns = dict[str, tuple[str, Callable[[Any], str]]]
"""Each column's heading, mapped to its key in a row and the function that formats its value."""


def processor() -> str:
    """Returns a line that names this machine's processor and the number of cores that may be used."""
    facts = processor_facts()
    name = facts.get("model name") or platform.machine()
    family = f" (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else ""
    return f"{name}{family}, {usable_cores()} cores"


def write_json(path: Path, suite: str, content: dict[str, Any]) -> None:
    header = {"version": FORMAT_VERSION, "suite": suite, "processor": processor()}
    path.write_text(json.dumps(header | content, indent=1) + "\n")


def _format_median(spread: Spread) -> str:
    return f"{spread['median']:.2f}"


def _format_range(spread: Spread) -> str:
    return f"{spread['median']:.2f} ({spread['min']:.2f} to {spread['max']:.2f})"


def table(title: str, rows: dict[str, dict[str, Any]], columns: Columns) -> str:
    """Returns an aligned table. A row that covers several tasks is followed by an indented line for each task."""

    def cells(label: str, row: dict[str, Any]) -> list[str]:
        return [label, *("-" if row[key] is None else show(row[key]) for key, show in columns.values())]

    lines = [[title, *columns]]
    for name, row in rows.items():
        tasks = row.get("by_task", {})
        lines += [cells(name, row), *(cells(f"  {task}", own) for task, own in tasks.items() if len(tasks) > 1)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def step_table(title: str, steps: dict[str, dict[str, float]]) -> str:
    rows = {name: {**ms, "overhead": (ms["scheduler"] + ms["messages"]) / ms["step"]} for name, ms in steps.items()}
    names = ["step", "draft", "target", "scheduler", "messages"]
    if any(ms["overlapped"] for ms in steps.values()):
        names.insert(3, "overlapped")
    parts: Columns = {f"{name}, ms": (name, "{:.2f}".format) for name in names}
    sizes: Columns = {name: (name, "{:.1f}".format) for name in ("requests", "tokens")}
    return table(title, rows, sizes | parts | {"last two": ("overhead", "{:.1%}".format)})


def _acceptance_rows(acceptance: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns a row for each contender and proposal source, and under it one for each adapter if there are several."""
    rows = {}
    for name, own in acceptance.items():
        for source, total in own["by_source"].items():
            parts = {adapter: sources[source] for adapter, sources in own["by_adapter"].items() if source in sources}
            if len(own["by_adapter"]) == 1:
                rows[", ".join(filter(None, (name, source, *parts)))] = total
            else:
                rows[f"{name}, {source}"] = total
                rows |= {f"{name}, {source}, {adapter}": part for adapter, part in parts.items()}
    return rows


def _speculation_table(shares: dict[str, Any]) -> str:
    rows = {f"{name}, {kind} steps": row for name, own in shares.items() for kind, row in own.items() if row}
    columns: Columns = {"steps": ("steps", str), "rejected tokens": ("rejected_tokens", str)}
    headings = {"drafting": "drafting", "rejected": "rejected rows", "both": "both"}
    return table("share of the time", rows, columns | {text: (key, "{:.2%}".format) for key, text in headings.items()})


def speed_tables(summary: dict[str, Any], with_profile: bool) -> str:
    kinds = ("decode", "total", "prefill")
    speeds: Columns = {f"{kind} tokens/s": (f"{kind}_tokens_per_s", _format_median) for kind in kinds}
    speeds["first token, s"] = ("first_token_s", _format_median)
    speeds["acceptance"] = ("acceptance_rate", "{:.0%}".format)
    speeds["efficiency"] = ("system_efficiency", "{:.0%}".format)
    if any(own["own_draft_share"] for own in summary["speeds"].values()):
        speeds["with own draft"] = ("own_draft_share", "{:.0%}".format)
    tables = [table("median", summary["speeds"], speeds)]
    if summary["ratios"]:
        ratios: Columns = {kind: (kind, _format_range) for kind in kinds}
        tables.append(
            table("median (range)", summary["ratios"], ratios | {"same text": ("same_text", "{:.0%}".format)})
        )
    if rows := _acceptance_rows(summary["acceptance"]):
        counts: Columns = {"proposed": ("num_draft_tokens", str), "accepted": ("num_accepted_tokens", str)}
        tables.append(table("source and adapter", rows, counts | {"acceptance": speeds["acceptance"]}))
    if with_profile:
        tables.append(step_table("mean decoding step", summary["step_ms"]))
        tables.append(_speculation_table(summary["speculation_shares"]))
    return "\n\n".join(tables)


def scaling_tables(summary: dict[str, Any]) -> str:
    queue = {waiting: {"us": microseconds} for waiting, microseconds in summary["scheduler_us_by_waiting"].items()}
    return "\n\n".join(
        [
            step_table("batch", summary["step_ms_by_requests"]),
            step_table("context", summary["step_ms_by_context"]),
            table("waiting requests", queue, {"scheduler, us a step": ("us", "{:.0f}".format)}),
        ]
    )


def gap_table(summary: dict[str, Any]) -> str:
    headings = {"median_ms": "median gap, ms", "mean_ms": "mean", "p90_ms": "p90", "draft_ms": "draft, ms"}
    headings |= {"scheduler_ms": "scheduler, ms", "tokens_per_sequence": "tokens a step"}
    columns: Columns = {heading: (key, "{:.2f}".format) for key, heading in headings.items()}
    return table("batch x context, mode", summary, columns | {"steps": ("steps", str)})


def start_table(summary: dict[str, Any]) -> str:
    headings = {"first_token_s": "start to first token, s", "pss_gb": "PSS, GB", "beyond_weights_gb": "less the target"}
    return table("median (range)", summary, {heading: (key, _format_range) for key, heading in headings.items()})


def perplexity_table(summary: dict[str, Any]) -> str:
    columns: Columns = {
        "tokens": ("tokens", str),
        "perplexity": ("perplexity", "{:.3f}".format),
        "% above the first": ("percent_above_first", "{:.2f}".format),
        "standard error": ("standard_error", "{:.2f}".format),
    }
    return table("engine", summary, columns)


def families_table(summary: dict[str, Any]) -> str:
    columns: Columns = {
        "decode, GB/s": ("decode_gb_per_s", _format_median),
        "decode / Llama": ("decode_ratio", _format_range),
        "prefill, GFLOP/s": ("prefill_gflop_per_s", _format_median),
        "prefill / Llama": ("prefill_ratio", _format_range),
        "5 tokens, plain steps": ("checking_steps", _format_median),
        "above Llama's": ("checking_excess", _format_range),
    }
    return table("median (range)", summary, columns)
