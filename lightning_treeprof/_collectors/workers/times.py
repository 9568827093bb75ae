"""In the main process: one loader's timed batches, added up."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..._events.call_tree import CallTree, Node
from ..._events.labels import OVERFLOW, Label
from ..._events.rows import exact_nodes, exact_rows, split
from ..._events.stats import Stats, Timings, timing_of
from ..._record.model import Row, Tree
from ..functions.naming import Path, corrected, function_rows
from .messages import Functions, FunctionTimes, row_path

# Shares of a batch: from which a row's self time is broken down, and a function has a row.
_MIN_SHARE, _LEAST_FUNCTION_SHARE = 0.05, 0.01
# Functions from an earlier epoch serve until a batch's time changes by this factor.
_STALE_FACTOR = 1.5
_PROFILES_KEPT = 8


class BatchTimes:
    """Sums are replaced and never changed, so any thread can read them."""

    def __init__(self) -> None:
        self._tree = CallTree()
        # A worker's first batch pays for imports, open files and empty buffers. It counts for want of others.
        self._first, self._later = Stats(), Stats()
        self._functions: Functions | None = None
        self._profiles = 0
        self._functions_batch_ns: float | None = None  # once their epoch has ended

    @property
    def stats(self) -> Stats:
        return self._later if self._later.steps else self._first

    @property
    def is_short(self) -> bool:
        return not self._later.steps

    @property
    def functions(self) -> Functions | None:
        then, now = self._functions_batch_ns, self._batch_ns()
        is_stale = then and now and max(then / now, now / then) > _STALE_FACTOR
        return None if is_stale else self._functions

    def _batch_ns(self) -> float | None:
        stats = self.stats
        return stats.rows[self._tree.root].total_ns / stats.steps if stats.steps else None

    def add(self, rows: Sequence[Row], *, is_first: bool) -> int:
        """Returns the batch's length."""
        nodes: list[Node] = []
        timings: Timings = {}
        for row in rows:
            nodes.append(self._node(nodes[row.parent], row) if nodes else self._tree.root)
            timing = timing_of(timings, nodes[-1])
            timing.self_ns += row.self_ns
            timing.calls += row.calls
            if row.min_ns is not None and row.max_ns is not None:
                timing.min_ns, timing.max_ns = min(timing.min_ns, row.min_ns), max(timing.max_ns, row.max_ns)
        stats = (self._first if is_first else self._later).copy()
        ns = stats.add(timings)
        self._first, self._later = (stats, self._later) if is_first else (self._first, stats)
        return ns

    def _node(self, parent: Node, row: Row) -> Node:
        if row.kind == OVERFLOW.kind:
            return self._tree.child(parent, OVERFLOW)
        return self._tree.child(parent, Label(row.name, row.kind, None, row.class_name, row.source))

    def add_functions(self, functions: Functions) -> None:
        """One batch says little of a random transform, so the earlier ones keep some weight."""
        earlier = self.functions or {}
        self._profiles = self._profiles + 1 if earlier else 1
        weight = 1 / min(self._profiles, _PROFILES_KEPT)
        self._functions = {
            path: _blend(earlier.get(path, new), new, weight) for path, new in functions.items()
        }
        self._functions_batch_ns = None

    def new_epoch(self) -> None:
        self._functions = self.functions
        self._functions_batch_ns = self._functions_batch_ns or self._batch_ns()
        self._first, self._later = Stats(), Stats()

    def tree(self, phase: str, name: str, epoch: int) -> Tree | None:
        if not (stats := self.stats).steps:
            return None
        root, functions = self._tree.root, self.functions or {}
        batch_ns, nodes = stats.rows[root].total_ns, exact_nodes(root, stats.rows)
        first, *rest = (replace(row, direction=None) for row in exact_rows(root, stats))
        tree = Tree(
            phase, "worker", stats.steps, (replace(first, name=name), *rest), epoch, host_steps=stats.steps
        )
        parts = {}
        for node, row in zip(nodes, tree.rows, strict=True):
            if row.self_ns >= _MIN_SHARE * batch_ns and (timed := functions.get(row_path(node))):
                times = _shared_out(timed, row.self_ns, stats.steps)
                parts[node] = function_rows(times, _LEAST_FUNCTION_SHARE * batch_ns, node.names)
        return split(tree, nodes, parts)


def _blend(old: FunctionTimes, new: FunctionTimes, weight: float) -> FunctionTimes:
    def mean(before: dict[Path, float], after: dict[Path, float]) -> dict[Path, float]:
        return {
            path: (1 - weight) * before.get(path, 0) + weight * after.get(path, 0) for path in after | before
        }

    return FunctionTimes(*map(mean, old, new)).trimmed()


def _shared_out(timed: FunctionTimes, self_ns: int, batches: int) -> dict[Path, float]:
    """The timer gives the proportions, and batches without it give the sum."""
    times = corrected(timed.ns, timed.slowed_ns, self_ns / batches)
    whole = sum(times.values())
    return {path: self_ns * ns / whole for path, ns in times.items()} if whole > 0 else {}
