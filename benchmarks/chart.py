"""Draws the slowdowns in saved results: `python -m benchmarks.chart OUT.png WORKLOAD=RESULTS.json ...`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

_NAMES = {
    "treeprof": "treeprof",
    "simple": "SimpleProfiler",
    "traceml": "TraceML",
    "advanced": "AdvancedProfiler",
    "pytorch": "PyTorchProfiler",
}


def main(output: str, *panels: str) -> None:
    figure = Figure(figsize=(5 * len(panels), 2.8), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        workload, _, path = panel.partition("=")
        results = json.loads(Path(path).read_text())
        found = {
            name: result
            for peer, name in _NAMES.items()
            if (result := results.get(f"overhead/{workload}/{peer}"))
        }
        labels = [f"{name}\n{result['steps']:,} steps" for name, result in found.items()]
        colors = ["#2f6fb3" if name == "treeprof" else "#b4bcc6" for name in found]
        bars = axes.barh(labels, [result["slowdown_pct"] for result in found.values()], color=colors)
        axes.bar_label(bars, fmt="%.1f%%", padding=3)
        axes.set(title=workload, xlabel="slowdown of the whole fit, %")
        axes.tick_params(axis="y", labelsize=8)
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
