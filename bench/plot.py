"""A bar chart of a benchmark's speeds."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_OURS, _OTHERS = "#1f6fb2", "#9aa5ad"


def write_plot(path: Path, speeds: dict[str, Any], ours: list[str], kinds: list[str], title: str) -> None:
    """One panel for each kind of speed. A bar is the median of the rounds, and its whisker their range."""
    figure = Figure(figsize=(1.5 + 3 * len(kinds), 1.3 + 0.4 * len(speeds)), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    for axes, kind in zip(figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0], kinds, strict=True):
        for row, (name, figures) in enumerate(speeds.items()):
            if (rate := figures[f"{kind}_tokens_per_s"]) is not None:
                whisker = [[rate["median"] - rate["min"]], [rate["max"] - rate["median"]]]
                bar = axes.barh(row, rate["median"], xerr=whisker, color=_OURS if name in ours else _OTHERS)
                axes.bar_label(bar, fmt="%.1f", padding=3)
        axes.set_yticks(range(len(speeds)), list(speeds))
        axes.set_ylim(len(speeds) - 0.4, -0.6)
        axes.set_xlabel(f"{kind} tokens/s")
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
