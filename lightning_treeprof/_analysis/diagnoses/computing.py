"""How much of a sampled row's time its operators account for. That part is real computing, and no fault."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from ..._record.model import Record, Row, Tree
from ..functions import without_functions
from ..metrics import Metrics
from .wording import users

# One slow core, per millisecond. Torch's own layers in the record show if this machine is slower still.
_FLOPS, _BYTES = 2e7, 2e6
_OPERATOR_MS = 0.015
# A call with more operators than this, and no backward to match, is a loop over samples or elements.
_LOOP_OPERATORS = 200
_BACKWARD_SHARE = 0.3
# Other work on its core leaves the caches cold. That costs this share of the work, or at most of the rest.
_COLD_SHARE, _MOST_COLD_SHARE = 0.1, 0.12


class Work(NamedTuple):
    """A row's own, in one step."""

    operators: float
    flops: float
    bytes: float

    def is_like(self, other: "Work") -> bool:
        return all(mine <= 1.5 * theirs for mine, theirs in zip(self, other, strict=True))


def own_code(row: Row) -> str | None:
    """The source of what the row itself runs, if the user wrote it."""
    return None if row.class_source else users(row.source)


class Computing:
    """Of the main phase's sampled tree, with its functions folded in."""

    def __init__(self, record: Record, tree: Tree) -> None:
        self.tree = tree
        self._record = record
        columns = (tree.column(f"self_{name}") for name in ("operators", "flops", "moved_bytes"))
        self.work = [Work(*(max(0, n or 0) / tree.steps for n in row)) for row in zip(*columns, strict=True)]
        self._passes: Counter[tuple[str | None, bool]] = Counter()
        for index, row in enumerate(tree.rows):
            if row.module is not None or tree.parts[index] == "backward":
                self._passes[row.module, self._is_backward(index)] += row.self_ns
        self._operator_ms = _OPERATOR_MS
        if (debugging := record.debugging) and debugging.stacks_share:
            nodes = debugging.checked_nodes or sum(work.operators for work in self.work) / 3
            self._operator_ms += max(0.0, debugging.stacks_share) * tree.step_ms / max(1, nodes)
        layers = [n for n, row in enumerate(tree.rows) if row.module and not own_code(row)]
        expected_ms = sum(self._kernels_ms(n) + self._operator_ms * self.work[n].operators for n in layers)
        taken_ms = tree.ms(sum(tree.rows[n].self_ns for n in layers))
        self._slowness = max(1 / max(0.1, 1 - record.contention), min(10.0, taken_ms / (expected_ms or 1e9)))

    def ms(self, index: int) -> float:
        """The host time that the row's operators may well need, with its waits for the GPU."""
        tree, row, operators = self.tree, self.tree.rows[index], self.work[index].operators
        # Computing takes about as long in the other pass, also where an extension hides its operators.
        other_ms = tree.ms(self._passes[row.module, not self._is_backward(index)])
        is_loop = operators > _LOOP_OPERATORS * max(1.0, row.calls / tree.steps)
        if is_loop and other_ms < _BACKWARD_SHARE * tree.ms(row.self_ns):
            operators = 0
        own_ms = self._slowness * (self._kernels_ms(index) + self._operator_ms * operators)
        return max(own_ms, other_ms if row.module is not None else 0.0) + self._wait_ms(index)

    def _is_backward(self, index: int) -> bool:
        return "backward" in (self.tree.rows[index].direction, self.tree.parts[index])

    def _kernels_ms(self, index: int) -> float:
        work = self.work[index]
        return 0.0 if self._record.device else work.flops / _FLOPS + work.bytes / _BYTES

    def _wait_ms(self, index: int) -> float:
        """A wait is at most as long as all of the step's GPU work."""
        tree = self.tree
        return tree.ms(tree.cuda_ns[0] or 0) if tree.column("syncs")[index] else 0.0


def with_cold_caches(metrics: Metrics, saved_ns: float) -> float:
    """What removing some work from each step saves, where the CPU does the computing too."""
    if metrics.record.device or metrics.steps is None:
        return saved_ns
    rest_ns = max(0.0, metrics.steps.total_ns - saved_ns)
    return saved_ns + min(_COLD_SHARE * saved_ns, _MOST_COLD_SHARE * rest_ns)


def computing_of(metrics: Metrics) -> Computing | None:
    """None if no step's operators were counted, or a GPU's were never timed."""
    tree = metrics.sampled
    if tree is None or "self_operators" not in tree.columns:
        return None
    return None if metrics.record.device and metrics.gpu_ms is None else _computing(metrics.record, tree)


@lru_cache(maxsize=1)
def _computing(record: Record, tree: Tree) -> Computing:
    return Computing(record, without_functions(tree))
