"""Runs torch's profiler over a window, with the ownership marks written into its own event stream."""

from typing import Any

import torch

from ..._record.format1 import Tree
from ..._record.model import Trace
from ..._windows import Ops
from .. import torch_private
from ..detail import Listener
from ..nodes import PROFILER, Node, Shape
from ..nsight import tools
from ..timeline import Cells
from .events import MARK, Mark, parse
from .trace import make_trace
from .tree import OpsTally


class _Marks(Listener):
    def __init__(self, marks: list[Mark], phase: str, title: str, own: Node) -> None:
        self._marks = marks
        self._phase = phase
        self._title = title
        self._own = own

    def _mark(self, node: Node | None) -> None:
        with torch_private.profiler_scope(f"{MARK}{len(self._marks)}"):
            self._marks.append(Mark(node, self._phase, self._title))

    def moved(self, node: Node) -> None:
        self._mark(node)

    def pause(self) -> None:
        self._mark(self._own)

    def end(self) -> None:
        self._mark(None)


class OpsRecorder:
    def __init__(self, shape: Shape) -> None:
        self.trace: Trace | None = None
        self.notes: dict[str, None] = {}
        self._shape = shape
        self._tallies: dict[str, OpsTally] = {}
        self._running: tuple[Any, Ops, bool] | None = None
        self._marks: list[Mark] = []
        self._step_start = 0
        self._steps: list[tuple[str, Cells]] = []

    def start(self, window: Ops, *, on_cuda: bool) -> str | None:
        """Returns the reason if it cannot."""
        reason = None
        if torch_private.profiler_is_running():
            reason = "another torch profiler is running. Stop it, or move the window."
        elif on_cuda and (tool := tools.attached_tool()):
            reason = f"{tool} holds the GPU's profiling interface. Record operators in a run without it."
        if reason:
            self.notes[f"No operators were recorded: {reason}"] = None
            return reason
        if on_cuda:
            torch.cuda.synchronize()
        profile = torch.autograd.profiler.profile(
            use_device="cuda" if on_cuda else None,
            use_kineto=True,
            record_shapes=window.shapes,
            with_stack=window.stacks,
            profile_memory=window.memory,
            with_flops=window.flops,
            experimental_config=torch_private.stack_config() if window.stacks else None,
        )
        profile.__enter__()
        self._running = profile, window, on_cuda
        return None

    def listener(self, phase: str, title: str) -> Listener:
        self._step_start = len(self._marks)
        return _Marks(self._marks, phase, title, self._shape.child(self._shape.root, PROFILER))

    def add_step(self, phase: str, cells: Cells) -> None:
        self._steps.append((phase, cells))

    def drop_step(self) -> None:
        """The last step turned out to be none."""
        for index in range(self._step_start, len(self._marks)):
            self._marks[index] = self._marks[index]._replace(node=None)

    def stop(self) -> None:
        if self._running is None:
            return
        (profile, window, on_cuda), marks, steps = self._running, self._marks, self._steps
        self._running, self._marks, self._steps = None, [], []
        profile.__exit__(None, None, None)
        raw = torch_private.raw_events(profile)
        if raw is None:
            self.notes["No operators were recorded: this torch does not give its raw events."] = None
        elif steps:
            events = parse(raw, marks, window)
            has_gpu = on_cuda and bool(events.kernels)
            if on_cuda and not has_gpu:
                self.notes["torch's profiler gave no GPU records, so operators have host times only."] = None
            for phase, cells in steps:
                self._tallies.setdefault(phase, OpsTally()).add_step(cells)
            for phase in {phase for phase, _ in steps}:
                self._tallies[phase].add_events(events, phase, window, has_gpu=has_gpu)
            self.trace, is_cut = make_trace(events)
            if is_cut:
                self.notes[f"The stored trace holds the first {len(self.trace.spans):,} spans."] = None

    def trees(self, epoch: int) -> list[Tree]:
        return [tally.tree(phase, self._shape.root, epoch) for phase, tally in self._tallies.items()]

    def clear(self) -> None:
        self._tallies, self.trace, self.notes = {}, None, {}
