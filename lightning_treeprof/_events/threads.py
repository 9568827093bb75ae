"""Time outside the epoch's sums: annotations in other threads, and spans that cross hooks."""

import threading

from msgspec.structs import replace

from .._record.model import Tree
from .call_tree import CallTree
from .labels import Label
from .log import MAX_CARRIED, EventLog
from .reducer import BETWEEN, Reducer
from .rows import rows_of_timings
from .stats import Timings, merge
from .totals import Totals

_SPANS = Label("spans", "root")


class OtherThreads:
    """Each thread has a log of its own, below a root with the thread's name. A call counts once it ends."""

    def __init__(self) -> None:
        self.has_unclosed_calls = False
        self._tree = CallTree()
        self._local = threading.local()
        self._timings: Timings = {}
        self._lock = threading.RLock()

    def log(self) -> EventLog:
        """The calling thread's."""
        log: EventLog | None = getattr(self._local, "log", None)
        if log is None:
            log = self._local.log = EventLog(self._tree)
            log.open(Label(threading.current_thread().name, "root"))
        if log.top.depth > MAX_CARRIED + 2:
            self.has_unclosed_calls = True
            log.move(log.top.at_depth(MAX_CARRIED + 1))
        return log

    def close(self, label: Label) -> None:
        log = self.log()
        log.close(label)
        log.end_step(None, log.clock(), carry_all=True)
        self._add(log.reduce().totals.between)
        log.restart(Totals(0))

    def add_span(self, label: Label, start: int, end: int) -> None:
        tree = self._tree
        reducer = Reducer(tree, start)
        frame = tree.call(tree.call(tree.base, _SPANS), label)
        reducer.add((frame, start, frame.parent, end, BETWEEN, end))
        self._add(reducer.totals.between)

    def _add(self, timings: Timings) -> None:
        """What a thread does outside its annotations is not known to be work, and is left out."""
        timings = {node: timing for node, timing in timings.items() if node.depth > 1}
        with self._lock:
            merge(timings, self._timings)

    def tree(self, phase: str, steps: int, epoch: int) -> Tree | None:
        with self._lock:
            timings = merge(self._timings, {})
        if not timings:
            return None
        rows = rows_of_timings(self._tree.root, timings, "")[1:]
        return Tree(
            phase, "thread", max(1, steps), tuple(replace(r, parent=r.parent - 1) for r in rows), epoch
        )

    def clear(self) -> None:
        self._timings = {}
