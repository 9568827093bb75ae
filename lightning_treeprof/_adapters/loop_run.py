"""One run of a plain loop: where its steps and epochs lie, and how it ends."""

import atexit
import os
import signal
import threading
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from .._faults import Faults
from .._options import Options
from .._output.loggers import OwnTensorBoard
from .._output.publisher import Publisher
from .._record.model import Record
from .._recording.catalog import Catalog
from .._recording.gpu import devices
from .._recording.ranks import find_ranks
from .._recording.session import Session


class Run:
    """From one `start` to its `stop`."""

    def __init__(
        self,
        options: Options,
        model: nn.Module | None,
        use_cuda: bool | None,
        faults: Faults,
        abandon: Callable[[], None],
    ) -> None:
        """`abandon` ends the run as incomplete."""
        self.faults = faults
        self.has_stepped = False
        self._has_closed_an_epoch = False
        ranks = find_ranks("loop", faults)
        self._board = OwnTensorBoard(options.dirpath) if options.dirpath else None
        self._publisher = Publisher(
            "loop", ranks, options.dirpath, options.filename, faults,
            loggers=lambda: [self._board] if self._board else [],
            step_axis=lambda: max(0, self.session.schedule.counts["train"] - 1),
        )  # fmt: skip
        self.session: Session = Session(
            options, "loop", ranks, self._publisher, faults, Catalog(model, show_root=True),
            partial(_locate, model, use_cuda),
        )  # fmt: skip
        if use_cuda and not torch.cuda.is_available():
            self.session.notes.append("use_cuda=True, but there is no CUDA device, so GPU times are absent.")
        self._last_words = _LastWords(abandon) if options.dirpath else None
        self.session.start()
        self.session.begin_step("train", alone=True)

    def step(self, samples: int | None) -> bool:
        """Returns whether an `exit_after` window ends here."""
        session, schedule = self.session, self.session.schedule
        if session.continue_streak(samples):
            return False
        stops = bool(schedule.windows) and schedule.stops_after("train", session.recorder.stepped)
        self.has_stepped = True
        session.end_step(samples=samples)
        if stops:
            session.leave_steps()
        else:
            session.begin_step("train", follows=True)
        return stops

    def _end_tail(self, *, counted: bool) -> None:
        if self.session.step is not None:
            self.session.end_step(counted=counted, alone=True)
            self.session.leave_steps()

    def _begin_epoch(self) -> None:
        self.session.begin_step("train", first=True, alone=not self.has_stepped)

    def epoch(self) -> Record | None:
        self._end_tail(counted=not self.has_stepped)
        record = self.session.close_epoch(complete=True)
        self._has_closed_an_epoch = True
        self._begin_epoch()
        return record

    def reset(self) -> None:
        self._end_tail(counted=False)
        self.session.drop_epoch()
        self._begin_epoch()

    def finish(self, *, complete: bool) -> Record | None:
        session = self.session
        try:
            # What follows the last `epoch()` is an epoch only if something happened in it.
            busy = not self.has_stepped and any(
                node.label.kind not in ("root", "profiler", "gc") and cell.calls
                for node, cell in session.timeline.cells.items()
            )
            wanted = session.has_steps or busy or not self._has_closed_an_epoch or not complete
            self._end_tail(counted=not self.has_stepped and wanted)
            record = session.close_epoch(complete=complete) if wanted else None
        finally:
            session.stop()
            if self._last_words:
                self._last_words.withdraw()
        if complete:
            session.warn_unreached(["train"])
        record = self._publisher.finish(wait=complete) or record
        if self._board:
            self._board.close()
        return record


def _locate(model: nn.Module | None, use_cuda: bool | None) -> torch.device:
    if use_cuda is False:
        return torch.device("cpu")
    where = devices.locate(model)
    if use_cuda and where.type != "cuda" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return where


class _LastWords:
    """Writes the partial epoch when the process ends without leaving the block: at exit, or on SIGTERM."""

    def __init__(self, abandon: Callable[[], None]) -> None:
        self._abandon = abandon
        self._pid = os.getpid()
        atexit.register(self._write)
        # A handler of the user's own decides for itself whether the process ends.
        if threading.current_thread() is threading.main_thread() and (
            signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        ):
            signal.signal(signal.SIGTERM, self._terminate)

    def _write(self) -> None:
        if os.getpid() == self._pid:
            self._abandon()

    def _terminate(self, number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        try:
            self._write()
        finally:
            signal.raise_signal(number)

    def withdraw(self) -> None:
        atexit.unregister(self._write)
        if threading.current_thread() is threading.main_thread() and (
            signal.getsignal(signal.SIGTERM) == self._terminate
        ):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
