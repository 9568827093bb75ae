"""In the main process: what is known of one loader in one phase."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from threading import get_ident
from typing import NamedTuple

from ..._events.active import active
from ..._record.model import Loader
from ..._torch_private import never_compiled
from ..._torch_private.dataloader import Settings
from ..base import Context
from .cores import usable_cores
from .in_process import InProcessBatches
from .messages import Order, Result
from .schedule import Schedule, Timed
from .times import BatchTimes

_serials = count()


class Likeness(NamedTuple):
    """What a loader shares with one that is made to take its place."""

    phase: str
    dataset: str
    source: str | None
    settings: Settings


@dataclass(slots=True)
class Usage:
    """In one epoch."""

    passes: int = 0
    starts: int = 0
    batches: int = 0
    start_ns: int = 0
    wait_ns: int = 0
    stop_ns: int = 0
    late_start_ns: int = 0
    # Of the batches whose CPU time was taken.
    cpu_ns: int = 0
    making_ns: int = 0


class LoaderState:
    def __init__(self, context: Context, name: str, likeness: Likeness) -> None:
        self.name = name
        self.likeness = likeness
        self.workers = likeness.settings.workers
        # Weak references: to something that lives as long as the loader, and to its dataset.
        self.owner: Callable[[], object] = lambda: None
        self.dataset: Callable[[], object] = lambda: None
        self.address = f"{os.getpid()}-{next(_serials)}"
        self.schedule = Schedule(context.options, self.workers)
        self.times = BatchTimes()
        self.in_process = InProcessBatches(context)
        self.usage = Usage()
        self.awaits_first_batch = False
        self.notes: set[str] = set()
        self._in_thread = False
        # New workers, after the first, that have yet to give a batch.
        self._late_starters = 0
        self._cores = usable_cores()
        self._log = context.log

    @property
    def is_in_use(self) -> bool:
        """In this epoch."""
        return bool(self.usage.passes or self.usage.batches)

    @never_compiled
    def pass_begun(self, ns: int, *, has_new_iterator: bool) -> None:
        self.usage.passes += 1
        self.usage.starts += has_new_iterator and self.workers > 0
        self._late_starters = max(0, self.workers - 1) * has_new_iterator
        self.usage.start_ns += ns
        self.awaits_first_batch = True

    @never_compiled
    def batch_taken(self, ns: int) -> None:
        usage = self.usage
        usage.batches += 1
        if self.awaits_first_batch:
            self.awaits_first_batch = False
            usage.start_ns += ns
            self._in_thread = get_ident() != self._log.thread
        else:
            usage.wait_ns += ns
            if self._late_starters:
                self._late_starters -= 1
                usage.late_start_ns += ns
            if not self.workers and not self._in_thread:
                self.in_process.batch_taken(ns)

    def order(self, number: int) -> int:
        """The number to send with the batch that is being handed out."""
        with self._log.faults.guard("timing a dataloader worker"):
            lacks_functions = self.times.functions is None
            if active.enabled and (timed := self.schedule.choose(number, lacks_functions=lacks_functions)):
                order = Order(number)
                order.address, order.with_functions = self.address, timed is Timed.FUNCTIONS
                return order
        return number

    @never_compiled
    def receive(self, number: int, pickled: bytes) -> None:
        """In the thread that unpickles batches, which with `pin_memory` is not the training thread."""
        log = self._log
        since = log.clock()
        with log.faults.guard("timing a dataloader worker"):
            result: Result = pickle.loads(pickled)
            if result.fault is not None:
                raise RuntimeError(result.fault)
            self.notes = self.notes.union(result.notes)
            if result.functions is not None:
                self.times.add_functions(result.functions)
                self.schedule.functions_done(result.cost_ns)
            else:
                self._add_rows(result, is_first=number < self.workers)
        if get_ident() == log.thread:
            log.charge(since)

    def _add_rows(self, result: Result, *, is_first: bool) -> None:
        ns = self.times.add(result.rows, is_first=is_first)
        if not is_first:
            self.schedule.rows_done(ns, result.cost_ns)
            self.usage.cpu_ns += result.cpu_ns
            self.usage.making_ns += result.wall_ns

    def facts(self) -> Loader:
        usage, likeness = self.usage, self.likeness
        return Loader(
            phase=likeness.phase,
            name=self.name,
            source=likeness.source,
            **likeness.settings._asdict(),
            cores=self._cores,
            passes=usage.passes,
            starts=usage.starts,
            batches=usage.batches,
            start_ns=usage.start_ns,
            wait_ns=usage.wait_ns,
            stop_ns=usage.stop_ns,
            late_start_ns=usage.late_start_ns,
            in_thread=self._in_thread,
            transforms=self.in_process.rows,
            cpu_share=round(usage.cpu_ns / usage.making_ns, 2) if usage.making_ns else None,
        )

    def new_epoch(self) -> None:
        self.schedule.new_epoch(was_short=self.times.is_short)
        self.times.new_epoch()
        self.usage, self.notes = Usage(), set()
