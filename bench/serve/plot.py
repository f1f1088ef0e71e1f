"""Draws each server's throughput and latencies against the request rate."""

from math import nan
from pathlib import Path
from typing import Any, Literal

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from .config import ServeConfig
from .report import describe_limits
from .summary import rate_label

_LATENCIES = {"ttft": "time to first token", "itl": "time between chunks", "tpot": "time per output token"}
_LINE_STYLES: dict[str, Literal["-", "--"]] = {"median": "-", "p99": "--"}
_LIMIT_STYLE: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1}


def write_plot(path: Path, summary: dict[str, Any], config: ServeConfig, title: str) -> None:
    """The rates are evenly spaced along the axis, so that a doubling series and an infinite rate both fit."""
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    panels = figure.subplot_mosaic([[*_LATENCIES], ["throughput", "attainment", "legend"]])
    legend = {}
    for index, (name, own) in enumerate(summary.items()):
        rows = list(own["rates"].values())
        style: dict[str, Any] = {"color": f"C{index}", "marker": "o", "markersize": 4}
        for metric in _LATENCIES:
            for statistic, line_style in _LINE_STYLES.items():
                values = [row[f"{metric}_ms"][statistic] if row[f"{metric}_ms"] else nan for row in rows]
                panels[metric].plot(values, linestyle=line_style, **style)
        [line] = panels["throughput"].plot([row["output_throughput"] for row in rows], **style)
        answered = [row["completed"] / (row["completed"] + row["failed"]) for row in rows]
        shares = [row["attainment"] for row in rows] if config.goodput else answered
        panels["attainment"].plot([100 * share for share in shares], **style)
        highest = "" if own["highest_rate"] is None else f": up to {rate_label(own['highest_rate'])} requests/s"
        legend[name.replace("$", r"\$") + highest] = line  # matplotlib would read text between dollar signs as TeX.

    for metric, label in _LATENCIES.items():
        panels[metric].set_ylabel(f"{label}, ms")
        if metric in config.goodput:
            panels[metric].axhline(config.goodput[metric], **_LIMIT_STYLE)
    if any(row["completed"] for own in summary.values() for row in own["rates"].values()):
        panels["ttft"].set_yscale("log")  # A queue makes this grow by orders of magnitude.
        panels["ttft"].yaxis.set_major_formatter("{x:g}")
        panels["ttft"].yaxis.set_minor_formatter(LogFormatter())
    for key in ("itl", "tpot", "throughput"):
        panels[key].set_ylim(0, 1.05 * panels[key].get_ylim()[1])
    panels["throughput"].set_ylabel("output tokens/s")
    panels["attainment"].set_ylim(-3, 103)
    panels["attainment"].set_ylabel("requests within the limits, %" if config.goodput else "requests answered, %")
    legend |= {statistic: Line2D([], [], color="gray", linestyle=own) for statistic, own in _LINE_STYLES.items()}
    if config.goodput:
        panels["attainment"].axhline(100 * config.attainment, **_LIMIT_STYLE)
        legend[f"limits: {describe_limits(config.goodput)}"] = Line2D([], [], **_LIMIT_STYLE)

    legend_panel = panels.pop("legend")
    legend_panel.axis("off")
    legend_panel.legend(list(legend.values()), list(legend), loc="center", frameon=False)
    for axes in panels.values():
        axes.set_xticks(range(len(config.rates)), list(map(rate_label, config.rates)))
        axes.set_xlabel("arrivals, requests/s")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
