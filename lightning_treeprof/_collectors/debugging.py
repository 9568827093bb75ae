"""Notices debugging aids that were left on, and measures what anomaly mode costs."""

import os
import traceback
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import torch

from .. import _torch_private as torch_private
from .._events.call_tree import Frame
from .._events.log import Observer
from .._events.stats import Timings
from .._events.step import Step
from .._record.model import Debugging
from .base import Collector, Context, Draft


class DebuggingCollector(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._watch: _AnomalyWatch | None = None
        # Of the latest observed training steps, if they ran under anomaly mode.
        self._costs: tuple[tuple[int, int], ...] = ()
        self._is_global = self._launch_blocking = False

    def poll(self, step: Step) -> None:
        if self._is_global and not torch.is_anomaly_enabled():
            self._costs = ()
        self._is_global = torch.is_anomaly_enabled()

    def observe(self, step: Step) -> Observer | None:
        self._launch_blocking = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1" and bool(self.context.devices())
        self._watch = _AnomalyWatch(self.context.log.clock) if step.loop == "train" else None
        return self._watch

    def finish(self, step: Step, timings: Timings, usual_ns: float, cost_ns: float) -> float:
        watch, self._watch = self._watch, None
        if watch and step.counted and not step.inspectors and step.window is None:
            cost = watch.stacks_ns, watch.checked_nodes
            self._costs = (*self._costs[-4:], cost) if watch.was_on else ()
        return 0.0

    def report(self, draft: Draft) -> None:
        costs = self._costs
        if costs or self._is_global or self._launch_blocking:
            middle = sorted(costs)[(len(costs) - 1) // 2] if costs else (None, None)
            draft.fields["debugging"] = Debugging(
                self._launch_blocking, bool(costs) or self._is_global, *middle
            )


class _AnomalyWatch(Observer):
    """Anomaly mode formats the Python stack for each new autograd node. This times the same, once a depth."""

    def __init__(self, clock: Callable[[], int]) -> None:
        self.was_on = False
        self.stacks_ns = self.checked_nodes = 0
        self._clock = clock
        self._thread = get_ident()
        self._ns_by_depth: dict[int, int] = {}
        # The next node's number at the last event, if the mode was on then, and a stack's cost there.
        self._number: int | None = None
        self._stack_ns = 0

    @torch_private.never_compiled
    def move(self, frame: Frame) -> None:
        if (self._number is None and not torch.is_anomaly_enabled()) or get_ident() != self._thread:
            return
        number = torch_private.next_sequence_number()
        self.stacks_ns += 0 if self._number is None else (number - self._number) * self._stack_ns
        self.was_on, self._number = True, number if torch.is_anomaly_enabled() else None
        if frame.depth not in self._ns_by_depth:
            since = self._clock()
            traceback.format_stack()
            self._ns_by_depth[frame.depth] = self._clock() - since
        self._stack_ns = self._ns_by_depth[frame.depth]

    def start_backward(self, nodes: Sequence[Any], forwards: Sequence[Frame | None]) -> None:
        if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled():
            self.checked_nodes += len(nodes)
