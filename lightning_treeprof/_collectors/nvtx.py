"""NVTX ranges for every row of a traced step, and the capture windows in which Nsight records them."""

import threading
from collections.abc import Callable

import torch

from .._events.call_tree import Frame, Node
from .._events.log import Observer
from .._events.step import Step
from .._windows import Capture
from . import nsight
from .backward import run_in_autograd_thread
from .base import Draft, WindowCollector
from .ranges import pop, push, range_name, step_name


class NvtxCollector(WindowCollector):
    window_type = Capture
    spans_epochs = True

    def open_window(self, window: Capture) -> None:
        if reason := nsight.why_unserved():
            self.context.log.faults.warn_once(f"{window!r}: {reason}", key="capture")
        nsight.start_capture()

    def close_window(self) -> None:
        nsight.stop_capture()

    def observe(self, step: Step) -> Observer | None:
        if not (self.context.options.nvtx or isinstance(step.window, Capture)):
            return None
        self.context.log.traced = True
        return _StepRanges(step_name(step.loop, step.index), self._step_ended)

    def _step_ended(self, ranges: "_StepRanges") -> None:
        self.context.log.traced = False
        for device in self.context.devices() if ranges.open_elsewhere else ():
            if device.type == "cuda":
                run_in_autograd_thread(device, ranges.close_here)

    def report(self, draft: Draft) -> None:
        if self.context.options.nvtx and torch.cuda.is_initialized():
            draft.notes.append(
                "GPU time is not sampled while nvtx=True, so that the trace shows only the job."
            )


class _StepRanges(Observer):
    """Keeps each thread's open ranges equal to the path of the row that owns the time."""

    def __init__(self, title: str, on_end: Callable[["_StepRanges"], None]) -> None:
        self._on_end = on_end
        self._thread = threading.get_ident()
        self._open: dict[int, list[Node]] = {}
        push(title)

    def move(self, frame: Frame) -> None:
        thread = threading.get_ident()
        opened = self._open.setdefault(thread, [])
        # An autograd thread shows only what lies inside the pass; the training thread has the rest.
        is_main = thread == self._thread
        wanted = []
        above: Node | None = frame.node
        while above is not None and above.parent is not None and (is_main or _is_inside_pass(above)):
            if _has_range(above):
                while opened and opened[-1].depth > above.depth:
                    opened.pop()
                    pop()
                if opened and opened[-1] is above:
                    break
                wanted.append(above)
            above = above.parent
        while opened and opened[-1] is not above:
            opened.pop()
            pop()
        for new in reversed(wanted):
            push(range_name(new), new.label.color)
            opened.append(new)

    def close_here(self) -> None:
        for _ in self._open.pop(threading.get_ident(), ()):
            pop()

    def end(self) -> None:
        self.close_here()
        pop()
        self._on_end(self)

    @property
    def open_elsewhere(self) -> bool:
        """Whether an autograd thread has ranges left, as it does after an error in backward."""
        return any(self._open.values())


def _is_inside_pass(node: Node) -> bool:
    return node.direction == "backward" and node.label.kind not in ("backward", "comm")


def _has_range(node: Node) -> bool:
    """A ModuleList is never called, and would only open and close around each of its children."""
    return node.label.class_name not in ("ModuleList", "ModuleDict") or node.label.kind != "module"
