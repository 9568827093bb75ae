"""Sends a run's records to its files and loggers. A failed output warns once, and the rest go on."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec.structs import replace

from .._analysis.history import History
from .._analysis.scalars import Scalars
from .._analysis.spread import Summary, spread_of, summarize
from .._faults import Faults
from .._record import storage
from .._record.model import Record
from .._render.text import log_text
from .exchange import Exchange
from .loggers import send

# How long rank 0 goes on looking for late summaries while it trains, and waits for them at the end.
_PATIENCE_S = 30.0
_FINAL_WAIT_S = 3.0


class Place(Protocol):
    @property
    def run_id(self) -> str: ...
    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    @property
    def store(self) -> Any: ...


@dataclasses.dataclass
class _Awaiting:
    """An epoch of rank 0's, safe on disk, whose text waits for the other ranks' summaries."""

    record: Record
    step: int
    summaries: dict[int, Summary]
    since: float
    polls: int = 0


class Publisher:
    def __init__(
        self,
        stage: str,
        place: Place,
        folder: str | None,
        filename: str | None,
        faults: Faults,
        *,
        loggers: Callable[[], Sequence[Any]],
        step_axis: Callable[[], int],
    ) -> None:
        self.waiting = False
        self._rank = place.rank
        self._faults = faults
        self._loggers = loggers
        self._step_axis = step_axis
        self._files = (
            None
            if folder is None
            else storage.ReportFiles(storage.absolute(folder), stage, filename, place.rank)
        )
        self._exchange = (
            None if place.store is None else Exchange(place.store, place.run_id, place.world_size)
        )
        self._history = History()
        self._scalars = Scalars()
        self._awaiting: _Awaiting | None = None
        self._last: Record | None = None

    def preview(self, record: Record) -> Record:
        with self._faults.guard("comparing epochs"):
            return self._history.complete(record)
        return record

    def publish(self, record: Record, *, closing: bool) -> Record:
        self._release()
        record = self.preview(record)
        if not closing:
            self._write(record, self._step_axis())
            return record
        self._history.remember(record)
        self._last = record
        if self._exchange is not None and record.complete:
            with self._faults.guard("exchanging summaries between ranks"):
                if self._rank:
                    self._exchange.post(record.epoch, summarize(record))
                else:
                    self._awaiting = _Awaiting(
                        record, self._step_axis(), {0: summarize(record)}, time.monotonic()
                    )
        if self._awaiting is None:
            self._write(record, self._step_axis())
        elif self._gather():
            self._release()
        else:
            self.waiting = True
            self._append(record)
        return self._last

    def _gather(self) -> bool:
        """Whether there is nothing more to wait for."""
        with self._faults.guard("exchanging summaries between ranks"):
            if self._exchange is not None and self._awaiting is not None:
                return self._exchange.take(self._awaiting.record.epoch, self._awaiting.summaries)
        return True

    def poll(self) -> None:
        """Called before each step. A step with an all-reduce proves that every rank has posted."""
        if (awaiting := self._awaiting) is None:
            return
        awaiting.polls += 1
        is_due = awaiting.polls > 1 and awaiting.polls.bit_count() == 1
        if is_due and (self._gather() or time.monotonic() - awaiting.since > _PATIENCE_S):
            self._release()

    def _release(self) -> None:
        if (awaiting := self._awaiting) is None:
            return
        self._gather()
        self._awaiting, self.waiting = None, False
        record = awaiting.record
        with self._faults.guard("comparing ranks"):
            record = replace(record, spread=spread_of(awaiting.summaries.values(), record.world_size))
        self._last = record
        self._write(record, awaiting.step)

    def finish(self, *, wait: bool) -> Record | None:
        """Returns the run's last record."""
        deadline = time.monotonic() + _FINAL_WAIT_S
        while wait and not self._gather() and time.monotonic() < deadline:
            time.sleep(0.02)
        self._release()
        return self._last

    def _append(self, record: Record) -> None:
        if self._files is not None:
            with self._faults.guard(f"writing {self._files.records_path}"):
                self._files.add_record(record)

    def _write(self, record: Record, step: int) -> None:
        if self._files is None:
            return
        self._append(record)
        text = ""
        with self._faults.guard(f"writing {self._files.text_path}"):
            text = log_text(record)
            self._files.add_text(text)
        loggers = self._loggers() if self._rank == 0 else ()
        scalars = None
        for logger in loggers:
            with self._faults.guard(f"logging to {type(logger).__name__}"):
                scalars = scalars or self._scalars.of(record)
                send(logger, scalars, record.stage, text, step)
