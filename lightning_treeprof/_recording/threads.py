"""Annotations in other threads: each thread name is a root of its own, outside the epoch's sums."""

import threading

from msgspec.structs import replace

from .._record.format1 import Tree
from .nodes import Label, Node, Shape
from .sums.ledger import one_step_tree
from .timeline import Cells, Clock, cell_of


class _Call:
    def __init__(self, label: Label, node: Node, start: int) -> None:
        self.label = label
        self.node = node
        self.start = start
        self.children_ns = 0


class _Stack(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


class OtherThreads:
    """A call counts, whole, in the epoch in which it ends."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._shape = Shape()
        self._cells: Cells = {}
        self._stack = _Stack()
        self._lock = threading.RLock()

    def open(self, label: Label) -> None:
        calls = self._stack.calls
        with self._lock:
            if calls:
                parent = calls[-1].node
            else:
                parent = self._shape.child(self._shape.root, Label(threading.current_thread().name, "other"))
            node = self._shape.child(parent, label)
        calls.append(_Call(label, node, self._clock()))

    def close(self, label: Label) -> None:
        now, calls = self._clock(), self._stack.calls
        while any(call.label.key == label.key for call in calls):
            call = calls.pop()
            ns = now - call.start
            if calls:
                calls[-1].children_ns += ns
            with self._lock:
                cell = cell_of(self._cells, call.node)
                cell.self_ns += ns - call.children_ns
                cell.count(ns)
            if call.label.key == label.key:
                return

    def tree(self, phase: str, steps: int, epoch: int) -> Tree | None:
        with self._lock:
            if not self._cells:
                return None
            _, *rows = one_step_tree(phase, "thread", self._shape.root, self._cells, epoch).rows
        rows = [replace(r, parent=r.parent - 1, kind="root" if r.kind == "other" else r.kind) for r in rows]
        return Tree(phase, "thread", max(1, steps), tuple(rows), epoch)

    def clear(self) -> None:
        with self._lock:
            self._cells = {}
