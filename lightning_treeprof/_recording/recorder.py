"""What annotations and patches talk to while a profiler runs."""

from collections.abc import Iterable
from threading import get_ident
from typing import Any

from .._faults import Faults
from . import torch_private
from .backward import BackwardPass, SyncMark
from .detail import Detail
from .nodes import BACKWARD_PASS, Shape
from .switchboard import board
from .threads import OtherThreads
from .timeline import Clock, Timeline

# Whether a backward pass opened a row, and its hooks.
BackwardToken = tuple[bool, BackwardPass | SyncMark | None]


class Recorder:
    def __init__(self, clock: Clock, faults: Faults, *, distributed: bool, times_optimizers: bool) -> None:
        self.thread = get_ident()
        self.timeline = Timeline(clock, Shape())
        self.other_threads = OtherThreads(clock)
        self.detail: Detail | None = None
        self.times_optimizers = times_optimizers
        # Whether the step emits NVTX ranges, so that annotations need not.
        self.tracing = False
        # How many backward passes are running, and how many rows for one the adapter has open.
        self.backward_depth = 0
        self.backward_rows = 0
        # Set by what happens during a step, and cleared by the session.
        self.stepped = False
        self.recompiled = False
        self.broken = False
        self._faults = faults
        self.distributed = distributed
        self._attributes_backward = torch_private.can_attribute_backward()

    def fail(self, error: Exception) -> None:
        """After a fault in a mark the sums cannot be trusted, so the session stops at the next step."""
        self.broken = True
        self.timeline.observer = self.timeline.tape = None
        self._faults.report("profiling", error)

    def set_detail(self, detail: Detail | None) -> None:
        self.detail = detail
        self.timeline.observer = detail.moved if detail else None
        board.refresh()

    def begin_backward(self, outputs: Iterable[Any], *, partial_pass: bool) -> BackwardToken:
        timeline = self.timeline
        self.backward_depth += 1
        outermost = self.backward_depth == 1 and not torch_private.in_backward()
        opens_row = outermost and not self.backward_rows
        if opens_row:
            timeline.open(BACKWARD_PASS)
        times_sync = outermost and self.distributed and not partial_pass
        detail = self.detail
        if (
            not (detail or times_sync)
            or not self._attributes_backward
            or torch_private.compiled_autograd_is_on()
        ):
            return opens_row, None
        if detail is None:
            return opens_row, SyncMark(timeline, outputs, self.fail)
        now = timeline.clock()
        hooks = BackwardPass(timeline, detail, self.fail, times_sync=times_sync)
        hooks.attach(outputs, partial_pass=partial_pass)
        timeline.observe(now)
        return opens_row, hooks

    def end_backward(self, token: BackwardToken) -> None:
        opened_row, hooks = token
        self.backward_depth -= 1
        if hooks is not None:
            hooks.detach()
        if opened_row:
            self.timeline.close(BACKWARD_PASS)
