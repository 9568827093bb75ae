"""Draws the slowdowns in saved results: `python -m benchmarks.chart OUT.png RESULTS.json ...`."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_WORKLOADS = ("resnet50", "gpt2", "small-gpu", "small-cpu")
_NAMES = {
    "treeprof": "treeprof",
    "simple": "SimpleProfiler",
    "traceml": "TraceML",
    "advanced": "AdvancedProfiler",
    "pytorch": "PyTorchProfiler",
}


def _draw(axes: Axes, slowdowns: dict[str, list[float]]) -> None:
    """A bar for each profiler's median round, and a line over the range of its rounds."""
    for place, (peer, rounds) in enumerate(slowdowns.items()):
        if not rounds:
            continue
        median = statistics.median(rounds)
        axes.barh(place, median, color="#2f6fb3" if peer == "treeprof" else "#b4bcc6")
        axes.hlines(place, min(rounds), max(rounds), color="black", linewidth=1)
        end = max(0, *rounds), place
        axes.annotate(f"{round(median, 1) + 0:.1f}%", end, (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(slowdowns)), [_NAMES[peer] for peer in slowdowns])
    axes.set_xlim(0, 1.2 * max(max(rounds, default=1) for rounds in slowdowns.values()))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main(output: str, *paths: str) -> None:
    files = [json.loads(Path(path).read_text()) for path in paths]

    def slowdowns(workload: str, peer: str) -> list[float]:
        return [r["slowdown_pct"] for file in files for r in file.get(f"overhead/{workload}/{peer}", ())]

    figure = Figure(figsize=(9, 4.6), layout="constrained")
    figure.supxlabel("Slowdown of the whole fit, %", size="medium")
    for axes, workload in zip(figure.subplots(2, 2).flat, _WORKLOADS, strict=True):
        _draw(axes, {peer: slowdowns(workload, peer) for peer in _NAMES})
        axes.set_title(workload)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
