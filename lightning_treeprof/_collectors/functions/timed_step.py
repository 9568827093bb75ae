"""An inspected step: the timer runs while one of the chosen rows owns the clock."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from threading import get_ident

from ..._events.active import RunLog
from ..._events.call_tree import Frame, Node
from ..._events.log import Observer
from ..._torch_private import never_compiled
from .stacks import Stack
from .timer import FunctionTimer, Timed

# Each start of the timer walks the stack.
_MAX_VISITS = 1_000


@dataclass
class TimedRow:
    # By the stack in which the row began.
    visits: dict[Stack, Timed] = field(default_factory=dict)
    around: Stack = ()
    is_whole: bool = True


class TimedStep(Observer):
    def __init__(self, log: RunLog, timer: FunctionTimer, nodes: Container[Node]) -> None:
        self.rows: dict[Node, TimedRow] = {}
        # What the timer added inside the rows. The log has its starts and stops.
        self.cost_ns = 0
        self._log = log
        self._timer = timer
        self._nodes = nodes
        self._frame = log.tree.base
        self._row: TimedRow | None = None
        self._since = self._visits = 0

    @never_compiled
    def move(self, frame: Frame) -> None:
        self.pause()
        previous, self._frame = self._frame, frame
        if frame.node not in self._nodes:
            return
        is_new = frame.node not in self.rows
        row = self.rows.setdefault(frame.node, TimedRow())
        self._visits += 1
        can_start = self._visits <= _MAX_VISITS and get_ident() == self._log.thread
        # A dataset is worth a look whoever wrote it.
        if not (can_start and self._timer.start(in_libraries=frame.node.label.kind == "data")):
            row.is_whole = False
            return
        if is_new or not previous.is_within(frame):
            row.around = self._timer.around
        self._row, self._since = row, self._log.clock()

    @never_compiled
    def pause(self) -> None:
        if (row := self._row) is None or get_ident() != self._log.thread:
            return
        self._row, ns = None, self._log.clock() - self._since
        self._timer.stop()
        timed = self._timer.take()
        self.cost_ns += max(0, ns - timed.ns.total())
        sums = row.visits.setdefault(row.around, Timed(Counter(), Counter()))
        sums.ns.update(timed.ns)
        sums.slowed_ns.update(timed.slowed_ns)

    def end(self) -> None:
        self.pause()
        self._timer.stop()
