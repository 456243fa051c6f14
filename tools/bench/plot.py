"""The benchmark's figures as bars, for the docs."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

_PANELS = (
    *("cnn, rows/s", "tiny, rows/s", "wide, rows/s"),
    *("First step, 2 ranks, s", "First step, 4 ranks, s", "Memory, 4 ranks, MB"),
)


def draw(results: dict[str, dict[str, list[float]]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(2, 3, sharey=True).flat, _PANELS, strict=True):
        for place, (contender, values) in enumerate(reversed(results[name].items())):
            median = statistics.median(values)
            color = "#2563eb" if contender == "paceline" else "#b6bcc6"
            axes.barh(place, median, color=color)
            axes.plot([min(values), max(values)], [place, place], color="#1f2937", linewidth=1)
        axes.set_yticks(range(len(results[name])), list(reversed(results[name])))
        better = "more" if "rows/s" in name else "less"
        axes.set_title(f"{name} ({better} is better)", fontsize=9, loc="left")
        axes.locator_params(axis="x", nbins=5)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
