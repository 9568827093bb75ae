"""For a slow loader with no workers: times the transforms of a batch now and then, in a log of their own."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from types import CodeType

from ..._events.active import RunLog, active
from ..._events.labels import Label
from ..._record.model import Row
from ..._torch_private import never_compiled
from ..base import Context
from .batch import FETCH_METHODS
from .search import dataset_class
from .transforms import Transforms, source_of

# A loader is slow from this mean batch.
_SLOW_NS = 2_000_000
# The loading before the first timed batch. Timing one costs about a millisecond, so the gaps then grow.
_FIRST_GAP_NS, _LONGEST_GAP_NS, _GROWTH = 80_000_000, 60_000_000_000, 8
_MAX_ROWS = 64


class InProcessBatches:
    def __init__(self, context: Context) -> None:
        self.rows: tuple[Row, ...] = ()  # of the latest timed batch
        self.is_due = False
        self._context = context
        self._gap_ns, self._ns, self._batches = _FIRST_GAP_NS, 0, 0

    def batch_taken(self, ns: int) -> None:
        self._ns += ns
        self._batches += 1
        if self._ns >= self._gap_ns and self._batches > 1:
            self.is_due |= self._ns >= _SLOW_NS * self._batches
            self._ns = self._batches = 0

    @never_compiled
    def can_time(self) -> bool:
        """Not on a step that something else is distorting."""
        step = self._context.step()
        is_taken = step is not None and (step.is_probed or bool(step.inspectors))
        return active.enabled and get_ident() == self._context.log.thread and not is_taken

    @contextmanager
    @never_compiled
    def timing(self, dataset: object, outermost: CodeType) -> Iterator[None]:
        run_log = self._context.log
        since, guard = run_log.clock(), run_log.faults.guard
        self.is_due, self._gap_ns = False, min(_LONGEST_GAP_NS, _GROWTH * self._gap_ns)
        transforms = Transforms(log := RunLog(run_log.faults), outermost)
        try:
            with guard("timing a loader's transforms"):
                transforms.install(dataset)
                log.open(Label("fetch", "data", source=source_of(dataset_class(dataset), FETCH_METHODS)))
            run_log.charge(since)
            yield
            log.move(log.tree.base)
        finally:
            since = run_log.clock()
            with guard("timing a loader's transforms"):
                transforms.remove()
        with guard("timing a loader's transforms"):
            self.rows = transforms.rows()[:_MAX_ROWS]
        run_log.charge(since)
