"""What annotations and patches talk to while a profiler runs."""

from collections.abc import Iterable
from threading import get_ident
from typing import Any

from .._faults import Faults
from . import torch_private
from .backward import BackwardPass
from .detail import Detail
from .nodes import BACKWARD_PASS, Shape
from .switchboard import board
from .threads import OtherThreads
from .timeline import Clock, Frame, Timeline

# The frame to return to after a backward pass, and its hooks.
BackwardToken = tuple[Frame, BackwardPass | None]


class Recorder:
    def __init__(self, clock: Clock, faults: Faults, *, distributed: bool, times_optimizers: bool) -> None:
        self.thread = get_ident()
        self.timeline = Timeline(clock, Shape())
        self.other_threads = OtherThreads(clock)
        self.detail: Detail | None = None
        self.times_optimizers = times_optimizers
        # Whether the step emits NVTX ranges, so that annotations need not.
        self.tracing = False
        self.backward_depth = 0
        # Set by what happens during a step, and cleared by the session.
        self.stepped = False
        self.recompiled = False
        self.broken = False
        self._faults = faults
        self._distributed = distributed
        self._attributes_backward = torch_private.can_attribute_backward()

    def fail(self, error: Exception) -> None:
        """After a fault in a mark the sums cannot be trusted, so the session stops at the next step."""
        self.broken = True
        self.timeline.observer = None
        self._faults.report("profiling", error)

    def set_detail(self, detail: Detail | None) -> None:
        self.detail = detail
        self.timeline.observer = detail.moved if detail else None
        board.refresh()

    def begin_backward(self, outputs: Iterable[Any], *, partial_pass: bool) -> BackwardToken:
        timeline = self.timeline
        caller = timeline.top
        self.backward_depth += 1
        outermost = self.backward_depth == 1
        if outermost and caller.label is not BACKWARD_PASS:
            timeline.open(BACKWARD_PASS)
        times_sync = outermost and self._distributed and not partial_pass
        wanted = (self.detail or times_sync) and self._attributes_backward
        if not wanted or torch_private.compiled_autograd_is_on():
            return caller, None
        now = timeline.clock()
        hooks = BackwardPass(timeline, self.detail, self.fail, times_sync=times_sync)
        hooks.attach(outputs, partial_pass=partial_pass)
        timeline.observe(now)
        return caller, hooks

    def end_backward(self, token: BackwardToken) -> None:
        timeline = self.timeline
        now = timeline.clock()
        caller, hooks = token
        self.backward_depth -= 1
        timeline.unwind(caller, now)
        if hooks is not None:
            for listener in self.detail.listeners if self.detail else ():
                listener.pause()
            hooks.detach()
        if hooks is not None or self.detail is not None:
            timeline.observe(now)
