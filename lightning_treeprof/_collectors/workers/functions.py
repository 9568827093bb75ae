"""In a worker: which Python functions hold each row's self time, in one batch."""

from collections import Counter, defaultdict
from functools import cache

from ..._events.call_tree import Frame, Node
from ..._events.log import Observer
from ..functions.naming import Path, paths_of
from ..functions.stacks import Origin, Stack
from ..functions.timer import FunctionTimer, Timed
from .messages import Functions, FunctionTimes, row_path
from .transforms import is_librarys

# Starting the timer costs a good part of a brief transform, so only its first calls are timed.
_BRIEF_NS, _BRIEF_CALLS_TIMED = 1_000_000, 2

# One for the worker's life, since it learns which functions it would slow.
_timer = cache(FunctionTimer)


class RowFunctions(Observer):
    def __init__(self) -> None:
        self._timer = _timer()
        self._node: Node | None = None
        self._is_timing = False
        self._calls: Counter[Node] = Counter()
        # The stack in which each row's latest call began.
        self._around: dict[Node, Stack] = {}
        self._timed: defaultdict[tuple[Node, Stack], Timed] = defaultdict(lambda: Timed(Counter(), Counter()))
        self._ns: Counter[Node] = Counter()

    def move(self, frame: Frame) -> None:
        left, node = self._node, frame.node
        self.end()
        self._node = node
        begins = left is None or not node.is_above(left)
        self._calls[node] += begins
        self._is_timing = node.depth > 0 and not self._has_seen_enough(node) and self._timer.start()
        if self._is_timing and begins:
            self._around[node] = self._timer.around

    def _has_seen_enough(self, node: Node) -> bool:
        if node.label.kind != "module" or self._calls[node] <= _BRIEF_CALLS_TIMED:
            return False
        return self._ns[node] < _BRIEF_NS * (self._calls[node] - 1)

    def end(self) -> None:
        if not self._is_timing:
            return
        self._timer.stop()
        self._is_timing = False
        if (node := self._node) is not None and (timed := self._timer.take()).ns:
            sums = self._timed[node, self._around.get(node, ())]
            sums.ns.update(timed.ns)
            sums.slowed_ns.update(timed.slowed_ns)
            self._ns[node] += timed.ns.total()

    def undisturbed_ns(self) -> float:
        """The time of the code that the timer has watched and not slowed."""
        return sum(t.ns.total() - t.slowed_ns.total() for t in self._timed.values())

    def result(self) -> Functions:
        if self._timer.error is not None:
            raise self._timer.error
        found: defaultdict[Node, FunctionTimes] = defaultdict(lambda: FunctionTimes({}, {}))
        for (node, around), timed in self._timed.items():
            for stacks, sums in zip(timed, found[node], strict=True):
                for path, ns in paths_of(stacks, around, {node.label.source or ""}).items():
                    named = path if _is_worth_naming(path, node) else ()
                    sums[named] = sums.get(named, 0) + ns
        return {row_path(node): times.trimmed() for node, times in found.items()}


def _is_worth_naming(path: Path, node: Node) -> bool:
    """A library's transform is as far as a user can change things, unless it calls their own code."""
    return bool(path) and (path[0].origin is Origin.USER or not is_librarys(node.label))
