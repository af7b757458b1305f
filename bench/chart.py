"""The chart of docs/performance.md: a line for each benchmark, and on it a mark for each case."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from bench.results import Comparison


def draw(comparisons: Iterable[Comparison], path: Path) -> None:
    lines = defaultdict(list)
    for comparison in comparisons:
        if comparison.ours and comparison.peers:
            label = comparison.function + (" (GPU)" if comparison.device == "cuda" else "")
            lines[label].append(min(map(comparison.ratio, comparison.peers)))

    figure = Figure(figsize=(8, 1.3 + 0.3 * len(lines)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1)
    for line, ratios in enumerate(lines.values()):
        for ratio in ratios:
            axes.plot(
                ratio, line, "o" if ratio >= 1 else "X", color="tab:blue" if ratio >= 1 else "tab:red", alpha=0.75
            )
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.minorticks_off()
    axes.set_yticks(range(len(lines)), list(lines))
    axes.invert_yaxis()
    axes.set_xlabel("The fastest peer's time over ours, a mark for each case. We lose left of 1×.")
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=130)
