"""Adds up a window's operators under the rows that ran them."""

from collections.abc import Iterator

from ..._events.call_tree import Node, unique_name
from ..._events.rows import make_row
from ..._events.stats import NEVER, Stats, Timings, WeightedStats
from ..._record.model import Kind, Op, Row, Tree
from ..._windows import Ops
from .events import Call, Events

_MAX_OP_ROWS = 200_000
_MEMORY = ("self_cpu_alloc_bytes", "self_cpu_free_bytes", "self_cuda_alloc_bytes", "self_cuda_free_bytes")
_OVERFLOW = Op("[overflow]", "main")


class _Place:
    """The sums of one row."""

    __slots__ = ("children", "calls", "self_ns", "gpu_ns", "min_ns", "max_ns", "flops", "memory")

    def __init__(self) -> None:
        self.children: dict[Op, _Place] = {}
        self.calls = self.self_ns = self.gpu_ns = self.flops = 0
        self.min_ns, self.max_ns = NEVER, -1
        self.memory = [0, 0, 0, 0]  # in the order of `_MEMORY`


class OpsTotals:
    def __init__(self) -> None:
        self._steps = Stats()
        self._owners: dict[Node, _Place] = {}
        self._rows = 0
        self._has_gpu = self._has_flops = self._has_memory = False

    def add_step(self, timings: Timings) -> None:
        """Only the calls count; the times come from the profiler's clock, so that they add up."""
        self._steps.add(timings)

    def add_events(self, events: Events, phase: str, window: Ops, *, has_gpu: bool) -> None:
        self._has_gpu |= has_gpu
        self._has_flops |= window.flops
        self._has_memory |= window.memory
        owners = [
            self._owners.setdefault(mark.node, _Place()) if mark.node and mark.phase == phase else None
            for mark in events.marks
        ]
        for mark, ns in _time_outside_operators(events):
            if owner := owners[mark]:
                owner.self_ns += ns
        places: dict[Call | None, _Place] = {}
        main = events.main_thread
        for call in events.calls:
            if owner := owners[call.mark]:
                op = Op(
                    call.name, "main" if call.thread == main else "autograd", False, call.shapes, call.stack
                )
                parent = places.get(call.parent, owner)
                places[call] = place = parent.children.get(op) or self._child(parent, op)
                place.calls += 1
                place.self_ns += max(0, call.self_ns)
                place.flops += call.flops
                ns = call.end - call.start
                if ns < place.min_ns:
                    place.min_ns = ns
                if ns > place.max_ns:
                    place.max_ns = ns
        for kernel in events.kernels:
            if owner := owners[kernel.mark]:
                op = Op(kernel.name, f"stream {kernel.thread}", True)
                place = self._child(places.get(kernel.parent, owner), op)
                place.calls += 1
                place.gpu_ns += kernel.end - kernel.start
        for caller, mark, on_gpu, nbytes in events.allocations:
            if mark >= 0 and (owner := owners[mark]):
                places.get(caller, owner).memory[2 * on_gpu + (nbytes < 0)] += abs(nbytes)

    def _child(self, parent: _Place, op: Op) -> _Place:
        if op not in parent.children:
            self._rows += 1
            return parent.children.setdefault(op if self._rows <= _MAX_OP_ROWS else _OVERFLOW, _Place())
        return parent.children[op]

    def tree(self, phase: str, root: Node, epoch: int) -> Tree:
        sums, weighted = self._steps.rows, WeightedStats([(self._steps, 1)])
        rows: list[Row] = []
        places = []
        stack: list[tuple[Node | Op, str, _Place, int]] = [(root, "", self._owners.get(root, _Place()), -1)]
        while stack:
            item, name, place, parent = stack.pop()
            places.append(place)
            below: list[tuple[Node | Op, str, _Place, int]] = []
            position = len(rows)
            if isinstance(item, Node):
                calls = sums[item].calls if item in sums else 0
                low, high, _, _ = weighted.of(item)[1]
                rows.append(make_row(item, parent, calls, place.self_ns, (low, high, None, None)))
                nodes = [node for node in item.children.values() if node in sums or node in self._owners]
                below = [(node, "", self._owners.get(node) or _Place(), position) for node in nodes]
            else:
                low, high = (place.min_ns, place.max_ns) if place.max_ns >= 0 else (None, None)
                kind: Kind = "overflow" if item is _OVERFLOW else "op"
                figures = place.calls, place.self_ns, low, high
                rows.append(Row(parent, name, kind, *figures, direction=rows[parent].direction, op=item))
            if place.children:
                taken = set(item.names) if isinstance(item, Node) else set()
                below += [(op, unique_name(op.name, taken), p, position) for op, p in place.children.items()]
            stack += reversed(below)
        steps = self._steps.steps
        gpu_steps = steps if self._has_gpu else 0
        return Tree(phase, "ops", steps, tuple(rows), epoch, steps, gpu_steps, columns=self._columns(places))

    def _columns(self, places: list[_Place]) -> dict[str, tuple[int | None, ...]]:
        columns: dict[str, tuple[int | None, ...]] = {}
        if self._has_gpu:
            columns["self_cuda_ns"] = tuple(place.gpu_ns for place in places)
        if self._has_flops:
            columns["self_flops"] = tuple(place.flops for place in places)
        if self._has_memory:
            names = _MEMORY if self._has_gpu else _MEMORY[:2]
            columns.update(zip(names, zip(*(place.memory for place in places), strict=True), strict=False))
        return columns


def _time_outside_operators(events: Events) -> Iterator[tuple[int, int]]:
    """For each mark, the time until the next one in which no operator ran."""
    times = events.times
    busy = ((call.start, call.end) for call in events.calls if call.parent is None)
    start, end = next(busy, (NEVER, NEVER))
    for mark in range(len(times) - 1):
        cursor, until = times[mark], times[mark + 1]
        free = 0
        while start < until:
            free += max(0, start - cursor)
            cursor = max(cursor, end)
            if end > until:
                break
            start, end = next(busy, (NEVER, NEVER))
        yield mark, free + max(0, until - cursor)
