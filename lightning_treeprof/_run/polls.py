"""When collectors may take a quick reading between two ordinary steps."""

from collections.abc import Sequence

from .._collectors.base import Collector
from .._events.step import Step

# The gaps start at one step, and widen with the run's length until they are about this long.
_LONGEST_GAP_NS = 1_000_000_000
_GAP_SHARE = 0.25


class Polls:
    def __init__(self, collectors: Sequence[Collector], phase: str) -> None:
        self._collectors = collectors
        self._phase = phase
        self._next = 0

    def before(self, step: Step, usual_ns: float) -> bool:
        """Returns whether one was due."""
        if step.phase != self._phase or step.index < self._next:
            return False
        for collector in self._collectors:
            collector.poll(step)
        self._next = step.index + round(min(_GAP_SHARE * step.index, _LONGEST_GAP_NS / (usual_ns or 1)))
        return True

    def steps_left(self, step: Step) -> float:
        return max(1, self._next - step.index) if step.phase == self._phase else float("inf")
