"""Draws the slowdowns in saved results: `python -m benchmarks.chart OUT.png [WORKLOAD=]RESULTS.json ...`."""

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


def main(output: str, *sources: str) -> None:
    panels: dict[str, dict[str, list[float]]] = {}
    for source in sources:
        chosen, path = source.split("=", 1) if "=" in source else (None, source)
        results = json.loads(Path(path).read_text())
        for workload in [chosen] if chosen else _WORKLOADS:
            for peer, rounds in panels.setdefault(workload, {peer: [] for peer in _NAMES}).items():
                rounds += [r["slowdown_pct"] for r in results.get(f"overhead/{workload}/{peer}", ())]
    rows = (len(panels) + 1) // 2
    figure = Figure(figsize=(9, 2.3 * rows), layout="constrained")
    figure.supxlabel("Slowdown of the whole fit, %", size="medium")
    for place, (workload, slowdowns) in enumerate(panels.items(), 1):
        _draw(figure.add_subplot(rows, 2, place, title=workload), slowdowns)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
