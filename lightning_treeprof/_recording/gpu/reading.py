"""Reads a held step's events once the GPU has run it, and learns each gap's habits from them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..._progress import progress
from ..nodes import Node
from ..timeline import Cells, cell_of
from .habits import Habit, HeldClock
from .idle import Stretch, explain_idle

_NEGLIGIBLE_NS = 30_000
_NO_KERNEL_NS = 700  # no kernel runs in less


class Gap:
    """The time from one mark to the next. The class holds what is usual, so that making one is cheap."""

    node: Node
    habit: Habit
    # The event and the host time at which its open part began, and the stretch's host time before that.
    start: Any = None
    since = host_ns = 0
    # The events around each part; a gap has several if it had to be held again.
    parts: tuple[tuple[Any, Any], ...] = ()
    # Host time of each finished stretch; all but the gap's last ended in a synchronization.
    stretches: tuple[int, ...] = ()
    starved = elsewhere = False


class Reading:
    """The GPU's side of one held step."""

    def __init__(self) -> None:
        self.cells: Cells = {}
        self.unmeasured: set[Node] = set()
        self.used_other_queue = False
        self.syncs: Counter[Node] = Counter()
        self.idle_ns: dict[Node, int] = {}
        self.sync_idle_ns = 0
        self._stretches: list[Stretch] = []

    def add(self, gaps: Sequence[Gap], held: HeldClock) -> None:
        elapsed, calibration, cells = held.device.elapsed_ns, held.calibration, self.cells
        self._stretches = stretches = []
        for gap in progress(gaps, "reading GPU events"):
            node, habit = gap.node, gap.habit
            queue_ns = 0.0
            for start, end in gap.parts:
                queue_ns += max(0.0, elapsed(start, end) - calibration.blank_ns)
            if gap.elsewhere:
                self.used_other_queue = True
                self.unmeasured.add(node)
            elif gap.starved and queue_ns > _NEGLIGIBLE_NS:
                self.unmeasured.add(node)
                habit.host_ns, habit.watch = gap.stretches, True
            else:
                habit.host_ns, habit.watch = gap.stretches, len(gap.parts) > 1
                habit.queue_ns = queue_ns if queue_ns > _NO_KERNEL_NS else 0
            known_ns = 0 if gap.elsewhere else int(habit.queue_ns or 0)
            cell = cells.get(node) or cell_of(cells, node)
            if known_ns:
                cell.self_ns += round(calibration.kernel_ns(known_ns, habit.allocations or 1))
            for host_ns in gap.stretches[:-1]:
                self.syncs[node] += 1
                stretches.append((node, host_ns, known_ns, True))
                known_ns = 0
            stretches.append((node, gap.stretches[-1], known_ns, False))

    def finish(self) -> None:
        for node in self.unmeasured:
            self.cells[node].self_ns = 0
        self.idle_ns, self.sync_idle_ns = explain_idle(self._stretches)
