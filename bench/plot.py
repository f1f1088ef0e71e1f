"""Draws a benchmark's speeds as a bar chart."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_UNDER_TEST_COLOR = "#1f6fb2"
_BASELINE_COLOR = "#9aa5ad"


def write_plot(path: Path, speeds: dict[str, Any], under_test: list[str], kinds: list[str], title: str) -> None:
    """Draws one panel for each kind of speed. A bar shows the median of the rounds, and its whisker their range."""
    figure = Figure(figsize=(1.5 + 3 * len(kinds), 1.3 + 0.4 * len(speeds)), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    for axes, kind in zip(figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0], kinds, strict=True):
        for row, (name, figures) in enumerate(speeds.items()):
            if (rate := figures[f"{kind}_tokens_per_s"]) is not None:
                whisker = [[rate["median"] - rate["min"]], [rate["max"] - rate["median"]]]
                bar = axes.barh(
                    row,
                    rate["median"],
                    xerr=whisker,
                    color=_UNDER_TEST_COLOR if name in under_test else _BASELINE_COLOR,
                )
                axes.bar_label(bar, fmt="%.1f", padding=3)
        axes.set_yticks(range(len(speeds)), list(speeds))
        axes.set_ylim(len(speeds) - 0.4, -0.6)
        axes.set_xlabel(f"{kind} tokens/s")
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
