"""Runs torch's profiler over a window, with the changes of call stack written into its own event stream."""

import functools
import gc
from contextlib import ExitStack
from typing import Any

import torch

from ... import _torch_private as torch_private
from ..._events.call_tree import Frame, Node
from ..._events.labels import PROFILER
from ..._events.log import Observer
from ..._events.stats import Timings
from ..._events.step import Step
from ..._patches import Function, Wrapped, hold
from ..._record.model import Trace, Tree
from ..._windows import Ops
from .. import nsight
from ..base import Context, Draft, WindowCollector
from ..gpu import devices
from ..ranges import step_name
from .events import MARK, Mark, parse
from .trace import make_trace
from .tree import OpsTotals


class _Recording(Observer):
    """One opening of a window. It observes each of its steps in turn."""

    def __init__(self, window: Ops, own: Node, *, on_cuda: bool) -> None:
        self.window = window
        self.on_cuda = on_cuda
        self.marks: list[Mark] = []
        self.steps: list[tuple[str, Timings]] = []
        self.undo = ExitStack()
        self.profile = torch.autograd.profiler.profile(
            use_device="cuda" if on_cuda else None,
            use_kineto=True,
            record_shapes=window.shapes,
            with_stack=window.stacks,
            profile_memory=window.memory,
            with_flops=window.flops,
            experimental_config=torch_private.stack_config() if window.stacks else None,
        )
        self._own = own
        self._step: Step | None = None
        self._marks_kept = 0

    def begin(self, step: Step) -> None:
        self._step = step

    def _mark(self, node: Node | None) -> None:
        if (step := self._step) is not None:
            with torch_private.profiler_scope(f"{MARK}{len(self.marks)}"):
                self.marks.append(Mark(node, step.loop, step_name(step.loop, step.index)))

    def move(self, frame: Frame) -> None:
        self._mark(frame.node)

    def pause(self) -> None:
        self._mark(self._own)

    def end(self) -> None:
        self._mark(None)

    def keep_step(self, phase: str, timings: Timings) -> None:
        self.steps.append((phase, timings))
        self._step, self._marks_kept = None, len(self.marks)

    def drop_step(self) -> None:
        """It found no batch, or did not end inside the window."""
        self.marks[self._marks_kept :] = [mark._replace(node=None) for mark in self.marks[self._marks_kept :]]
        self._step = None


class OpsCollector(WindowCollector):
    window_type = Ops
    spans_epochs = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._recording: _Recording | None = None
        self._totals: dict[str, OpsTotals] = {}
        self._trees: dict[str, Tree] = {}
        self._trace: Trace | None = None
        self._notes: dict[str, None] = {}

    def open_window(self, window: Ops) -> str | None:
        on_cuda = any(device.type == "cuda" for device in self.context.devices())
        if torch_private.profiler_is_running() or _a_profiler_is_warming_up():
            return self._give_up(_BUSY)
        if on_cuda and (tool := nsight.attached_tool()):
            return self._give_up(
                f"{tool} holds the GPU's profiling interface. Record operators in a run without it."
            )
        tree = self.context.log.tree
        recording = _Recording(window, tree.child(tree.root, PROFILER), on_cuda=on_cuda)
        if on_cuda:
            devices.synchronize()
        with devices.one_in_use():
            recording.profile.__enter__()
            self._recording = recording
        _recording_now.append(self)
        recording.undo.callback(_recording_now.remove, self)
        hold(recording.undo, _MAKE_WAY)
        return None

    def _give_up(self, reason: str) -> str:
        self._notes[f"No operators were recorded: {reason}"] = None
        return reason

    def make_way(self) -> None:
        """There can be only one torch profiler, and the user's comes first."""
        log = self.context.log
        since = log.clock()
        with log.faults.guard("closing an operator window"):
            self.close_window()
        log.charge(since)
        note = "An operator window was cut short, since another torch profiler started. Move one of them."
        self._notes[note] = None
        log.faults.warn_once(note)

    def observe(self, step: Step) -> Observer | None:
        if self._recording is not None:
            self._recording.begin(step)
        return self._recording

    def finish(self, step: Step, timings: Timings, usual_ns: float, cost_ns: float) -> float:
        if self._recording is not None:
            self._recording.keep_step(step.loop, timings) if step.counted else self._recording.drop_step()
        return 0.0

    def close_window(self) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        recording.drop_step()
        with recording.undo, devices.one_in_use():
            recording.profile.__exit__(None, None, None)
        raw = torch_private.raw_events(recording.profile)
        if raw is None:
            self._give_up("this torch does not give its raw events.")
        elif recording.steps:
            self._add(recording, raw)

    def _add(self, recording: _Recording, raw: list[Any]) -> None:
        events = parse(raw, recording.marks, recording.window)
        has_gpu = recording.on_cuda and bool(events.kernels)
        if recording.on_cuda and not has_gpu:
            self._notes["torch's profiler gave no GPU records, so operators have host times only."] = None
        for phase, timings in recording.steps:
            self._totals.setdefault(phase, OpsTotals()).add_step(timings)
        log = self.context.log
        for phase in dict.fromkeys(phase for phase, _ in recording.steps):
            self._totals[phase].add_events(events, phase, recording.window, has_gpu=has_gpu)
            self._trees[phase] = self._totals[phase].tree(phase, log.tree.root, log.epoch)
        self._trace, is_cut = make_trace(events)
        if is_cut:
            self._notes[f"The stored trace holds the first {len(self._trace.spans):,} spans."] = None

    def report(self, draft: Draft) -> None:
        draft.trees += self._trees.values()
        draft.notes += self._notes
        draft.fields["trace"] = self._trace

    def new_epoch(self) -> None:
        self._totals, self._trees, self._trace, self._notes = {}, {}, None, {}


_BUSY = "another torch profiler is running. Stop it, or move the window."
_recording_now: list[OpsCollector] = []


def _a_profiler_is_warming_up() -> bool:
    """torch tells only of one that records, so the others have to be looked for."""
    return any(
        type(found) is torch.autograd.profiler.profile and torch_private.is_warming_up(found)
        for found in gc.get_referrers(torch.autograd.profiler.profile)
    )


def _wrap_start(start: Function) -> Function:
    @functools.wraps(start)
    def make_way_and_start(*args: Any, **kwargs: Any) -> Any:
        for collector in list(_recording_now):
            collector.make_way()
        return start(*args, **kwargs)

    return make_way_and_start


_MAKE_WAY = Wrapped(*torch_private.PROFILER_START, _wrap_start)
