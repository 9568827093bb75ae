"""A few whole steps from all over an epoch, which can show how its steps changed."""

import statistics
from collections import Counter
from typing import NamedTuple

from .._record.model import TREND_WINDOW, Path, StepTimes, Trend
from .call_tree import Node
from .stats import Timings

# Steps are drawn as samples are, but by another irrational number, so that the two do not coincide.
_STRIDE = 2**0.5
_MOST_DRAWN = 32
# A row is kept if it takes this share of any window of steps.
_LEAST_SHARE = 0.02
_MOST_ROWS = 12


class KeptSteps(NamedTuple):
    """The first few steps, and those that are drawn at a rate which halves as they pile up."""

    rate: float = 1.0
    steps: tuple[tuple[int, Timings], ...] = ()

    def offered(self, index: int, timings: Timings) -> "KeptSteps":
        if index * _STRIDE % 1 >= self.rate:
            return self
        steps = (*self.steps, (index, timings))
        if len(steps) <= TREND_WINDOW + _MOST_DRAWN:
            return KeptSteps(self.rate, steps)
        rate = self.rate / 2
        drawn = (step for step in steps[TREND_WINDOW:] if step[0] * _STRIDE % 1 < rate)
        return KeptSteps(rate, (*steps[:TREND_WINDOW], *drawn))

    def usual_ns(self, node: Node) -> int:
        """The row's median self time, which slow steps do not raise as they do its mean."""
        times = [timings[node].self_ns if node in timings else 0 for _, timings in self.steps]
        return statistics.median_low(times or [0])

    def trend(self, epoch: int) -> Trend:
        steps = [(index, _self_us(timings)) for index, timings in self.steps]
        shares: dict[Node, float] = {}
        for start in range(0, len(steps), TREND_WINDOW):
            sums: Counter[Node] = Counter()
            for _, times in steps[start : start + TREND_WINDOW]:
                sums.update(times)
            whole = sums.total() or 1
            shares |= {node: us / whole for node, us in sums.items() if us / whole > shares.get(node, 0)}
        nodes = sorted(shares, key=lambda node: -shares[node])[:_MOST_ROWS]
        nodes = [node for node in nodes if shares[node] >= _LEAST_SHARE]
        return Trend(
            tuple(map(_path, nodes)),
            tuple(
                StepTimes(epoch, index, sum(times.values()), tuple(times.get(node, 0) for node in nodes))
                for index, times in steps
            ),
        )


def _self_us(timings: Timings) -> dict[Node, int]:
    """As the `steps` tree has them, less the profiler's own work and compiling."""
    times: dict[Node, int] = {}
    for node, timing in timings.items():
        if node.label.kind not in ("profiler", "compile"):
            row = node.parent if node.parent and node.hidden and not node.children else node
            times[row] = times.get(row, 0) + timing.self_ns // 1000
    return times


def _path(node: Node | None) -> Path:
    names = []
    while node is not None:
        names.append(node.name)
        node = node.parent
    return tuple(reversed(names))
