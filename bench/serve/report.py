"""Formats the serve suite's summary for the terminal."""

import math
from collections import Counter
from typing import Any

from ..report import Columns, table
from .config import ServeConfig
from .summary import rate_label

_MAX_CAUSES = 5
_NOTABLE_LAG_MS = 50


def _format_percentiles(ms: dict[str, float]) -> str:
    return f"{ms['median']:.1f} / {ms['p99']:.1f}"


def describe_limits(goodput: dict[str, float]) -> str:
    return ", ".join(f"{metric.upper()} {ms:g} ms" for metric, ms in goodput.items())


def _rates_table(rates: dict[str, Any], with_goodput: bool) -> str:
    columns: Columns = {
        "done": ("completed", str),
        "failed": ("failed", str),
        "requests/s": ("request_throughput", "{:.2f}".format),
        "tokens/s": ("output_throughput", "{:.1f}".format),
        **{f"{metric.upper()}, ms": (f"{metric}_ms", _format_percentiles) for metric in ("ttft", "itl", "tpot")},
        "tokens/chunk": ("tokens_per_chunk", "{:.2f}".format),
    }
    if with_goodput:
        columns["goodput/s"] = ("request_goodput", "{:.2f}".format)
        columns["within limits"] = ("attainment", "{:.1%}".format)
    return table("rate", rates, columns)


def _verdict(highest_rate: float | None, config: ServeConfig) -> str:
    finite = [rate for rate in config.rates if math.isfinite(rate)]
    if not (config.goodput and finite):
        return "Give --goodput and finite rates to find the highest rate that meets a latency limit."
    lead = f"Highest rate with {100 * config.attainment:g}% of requests within {describe_limits(config.goodput)}"
    if highest_rate is None:
        return f"{lead}: none, since the lowest rate ({rate_label(finite[0])}) misses"
    remark = ", the highest that was tried" if highest_rate == finite[-1] else ""
    return f"{lead}: {rate_label(highest_rate)} requests/s{remark}"


def _warnings(rates: dict[str, Any]) -> list[str]:
    """Returns a line for each of the commonest causes of failure, and one if the client held its requests up."""
    causes: Counter[str] = Counter()
    for figures in rates.values():
        causes.update(figures["errors"])
    commonest = causes.most_common(_MAX_CAUSES)
    lines = [f"{count} failed: {cause}" for cause, count in commonest]
    if num_others := causes.total() - sum(count for _, count in commonest):
        lines.append(f"{num_others} failed for other causes")
    if (lag_ms := max(figures["client_lag_ms"]["p99"] for figures in rates.values())) > _NOTABLE_LAG_MS:
        lines.append(f"The client sent requests up to {lag_ms:.0f} ms late (p99), which the latencies include.")
    return lines


def serve_tables(summary: dict[str, Any], config: ServeConfig) -> str:
    parts = []
    for name, url in config.urls:
        own = summary[name]
        lines = [name if name == url else f"{name}: {url}", _rates_table(own["rates"], bool(config.goodput))]
        parts.append("\n".join([*lines, *_warnings(own["rates"]), _verdict(own["highest_rate"], config)]))
    return "\n\n".join(parts)
