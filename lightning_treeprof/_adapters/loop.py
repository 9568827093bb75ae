"""`profile`: the profiler for plain loops and notebooks."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterable, Sequence
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any

import torch
from torch import nn

from .. import _checks as check
from .._faults import Faults
from .._options import TEN_MINUTES, AnyPath, make_options, make_view
from .._output import terminal
from .._output.loggers import OwnTensorBoard
from .._output.publisher import Publisher
from .._output.report import Report
from .._record import devices
from .._record.catalog import Catalog
from .._record.ranks import find_ranks
from .._record.session import Session
from .._record.switchboard import switched_off
from .._record.torch_private import never_compiled
from .._render.display import display_lines
from .._report.model import Record
from .._windows import Capture, Ops

_NOTHING = Record("loop", run_id="", epoch=0, rank=0, complete=False, started=0.0, trees=())


class profile:
    """Profile a block of code, with no Lightning.

    Call `step()` after each batch; without it the whole block is one sampled step. It takes the options
    of `TreeProfiler`, and writes files and TensorBoard events only when given `dirpath`.

    Args:
        model: The model whose modules get rows. Without it, each outermost module called is one.
        use_cuda: Whether to time the GPU. By default, when the model is on one.
        ops: As for `TreeProfiler`, or True for operators over the whole block.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        use_cuda: bool | None = None,
        *,
        dirpath: AnyPath | None = None,
        filename: str | None = None,
        max_overhead: float = 0.01,
        every_n_steps: int | None = None,
        warmup_steps: int = 2,
        report_every: timedelta | int | None = TEN_MINUTES,
        nvtx: bool = False,
        capture: Capture | Sequence[Capture] | None = None,
        ops: Ops | Sequence[Ops] | bool | None = None,
        depth: int | None = None,
        min_pct: float = 1.0,
        sort_by: str = "total",
    ) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(check.complaint("model", model, "a torch.nn.Module or None"))
        if isinstance(ops, bool):
            ops = Ops(0, sys.maxsize, ranks="all") if ops else None
        self._options = make_options(
            dirpath, filename, max_overhead=max_overhead, every_n_steps=every_n_steps,
            warmup_steps=warmup_steps, report_every=report_every, nvtx=nvtx, capture=capture, ops=ops,
            depth=depth, min_pct=min_pct, sort_by=sort_by,
        )  # fmt: skip
        for window in self._options.windows:
            if window.phase != "train":
                raise ValueError(check.complaint("a window's phase", window.phase, "'train' in a plain loop"))
        self._model = model
        self._use_cuda = None if use_cuda is None else check.flag("use_cuda", use_cuda)
        self._run: _Run | None = None
        self._last = _NOTHING

    def __enter__(self) -> "profile":
        self.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._stop(complete=error is None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    @never_compiled
    def start(self) -> None:
        """Start a run, as entering the block does. While one is running, it does nothing."""
        if self._run is not None:
            return
        self._last = _NOTHING
        if not switched_off():
            faults = Faults()
            with faults.guard("starting to profile"):
                self._run = _Run(self, faults)

    def stop(self) -> None:
        """Write the last epoch and end the run, as leaving the block does. A repeat does nothing."""
        self._stop(complete=True)

    @never_compiled
    def _stop(self, *, complete: bool) -> None:
        run, self._run = self._run, None
        if run is not None:
            with run.faults.guard("ending the profile"):
                self._last = run.finish(complete=complete) or self._last

    @never_compiled
    def step(self, samples: int | None = None) -> None:
        """End one batch and start the next. Give its size as `samples` to get samples per second."""
        if samples is not None and (type(samples) is not int or samples < 0):
            samples = check.integer("samples", samples, 0)
        if self._run is not None and self._run.step(samples):
            self.stop()
            raise SystemExit(0)

    @never_compiled
    def epoch(self) -> Report:
        """Close the epoch, write it, and return its report."""
        if self._run is not None:
            self._last = self._run.epoch() or self._last
        return Report(self._last)

    @never_compiled
    def reset(self) -> None:
        """Drop the unfinished epoch."""
        self._last = _NOTHING
        if self._run is not None:
            self._run.reset()

    @property
    def report(self) -> Report:
        """The epoch so far; after the run, its last epoch."""
        return Report(self._current())

    @never_compiled
    def _current(self) -> Record:
        run = self._run
        return run.session.so_far(alone=not run.has_stepped) if run and run.session.running else self._last

    def display(
        self,
        *,
        min_pct: float | None = None,
        depth: int | None = None,
        sort_by: str | None = None,
        allow: str | Iterable[str] | None = None,
        block: str | Iterable[str] | None = None,
        roots: str | Iterable[str] | None = None,
        color: bool | None = None,
    ) -> None:
        """Print the totals and the call tree of `report`.

        Args:
            min_pct, depth, sort_by: As for the profile, whose values are the defaults.
            allow: Show only rows with these names, the rows above them and those below.
            block: Hide rows with these names, and those below.
            roots: Start the tree at the rows with these names.
            color: Colour rows by depth. By default, on a terminal or in a notebook.

        A name is a row's name, a module's full name or a class name, and may have `*` wildcards.
        """
        own = self._options.view
        view = make_view(
            own.depth if depth is None else depth,
            own.min_pct if min_pct is None else min_pct,
            own.sort_by if sort_by is None else sort_by,
        )
        names = {
            "allow": _names("allow", allow),
            "block": _names("block", block),
            "roots": _names("roots", roots),
        }
        lines = display_lines(self._current(), view, **names)
        terminal.show(lines, color=None if color is None else check.flag("color", color))


def _names(option: str, value: str | Iterable[str] | None) -> list[str] | None:
    if value is None:
        return None
    if not isinstance(value, Iterable):
        raise TypeError(check.complaint(option, value, "a name, a list of names, or None"))
    return [check.text(option, name) for name in ([value] if isinstance(value, str) else value)]


class _Run:
    """From one `start` to its `stop`."""

    def __init__(self, owner: profile, faults: Faults) -> None:
        options, model = owner._options, owner._model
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
            partial(_locate, model, owner._use_cuda),
        )  # fmt: skip
        if owner._use_cuda and not torch.cuda.is_available():
            self.session.notes.append("use_cuda=True, but there is no CUDA device, so GPU times are absent.")
        self._last_words = _LastWords(owner) if options.dirpath else None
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

    def __init__(self, owner: profile) -> None:
        self._owner = owner
        self._pid = os.getpid()
        atexit.register(self._write)
        # A handler of the user's own decides for itself whether the process ends.
        if threading.current_thread() is threading.main_thread() and (
            signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        ):
            signal.signal(signal.SIGTERM, self._terminate)

    def _write(self) -> None:
        if os.getpid() == self._pid:
            self._owner._stop(complete=False)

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
