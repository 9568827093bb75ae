"""What profiling costs the host, and how much of that lengthens the run."""

import time
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from ..._record.model import GPU_BOUND
from ..nodes import Label, Shape
from ..timeline import Timeline
from .ledger import Ledger

# A real step evicts the profiler from the CPU's caches. In the benchmarks that multiplies the cost of its
# marks by about this, unless the step is too short to evict much.
_COLD_FACTOR = 6
_COLD_SHARE = 0.01


class Hold(NamedTuple):
    """A held step: the GPU's own work, the spins added to it, and what the step cost the host."""

    work_ns: float
    spun_ns: float
    cost_ns: float


class Overhead:
    def __init__(self) -> None:
        # By phase: this epoch's costs, and the latest held step.
        self.costs: defaultdict[str, float] = defaultdict(float)
        self.holds: dict[str, Hold] = {}
        self.call_ns = _cost_of_a_call()

    def of_marks(self, calls: int, step_ns: float) -> float:
        """An ordinary step's marks are too brief to time, so their cost is estimated."""
        warm_ns = calls * self.call_ns
        return min(_COLD_FACTOR * warm_ns, warm_ns + _COLD_SHARE * step_ns)

    def stated_ns(self, ledger: Ledger) -> int:
        return round(sum(ns * self._exposed(phase, ledger) for phase, ns in self.costs.items()))

    def _exposed(self, phase: str, ledger: Ledger) -> float:
        """A host that runs ahead of the GPU can lose time for free. A held step shows how much."""
        hold, step_ns = self.holds.get(phase), ledger.mean_step_ns(phase)
        if not (hold and hold.cost_ns and step_ns) or hold.work_ns < GPU_BOUND * step_ns:
            return 1.0
        longer_ns = hold.spun_ns - max(0.0, step_ns - hold.work_ns)
        return min(1.0, max(0.0, longer_ns) / hold.cost_ns)


@cache
def _cost_of_a_call() -> float:
    """What marking one call costs on this machine, with warm caches."""
    timeline, label, calls = Timeline(time.perf_counter_ns, Shape()), Label("calibration", "region"), 50
    rounds = []
    for _ in range(5):
        start = time.perf_counter_ns()
        for _ in range(calls):
            timeline.open(label)
            timeline.close(label)
        rounds.append((time.perf_counter_ns() - start) / calls)
    # Half of the cost lies in the layers above the timeline.
    return 2 * min(rounds)
