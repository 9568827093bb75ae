"""The process-wide state that lets annotations and patches find a recorder without a handle."""

import os
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from torch import nn

from . import torch_private

if TYPE_CHECKING:
    from .recorder import Recorder


class Switchboard:
    __slots__ = (
        "on", "enabled", "nvtx", "open_ranges", "running", "by_thread", "watching",
        "original_call", "stock_call",
    )  # fmt: skip

    def __init__(self) -> None:
        self.enabled = True
        self.nvtx = False
        self.original_call: Callable[..., Any] = nn.Module.__call__
        self.stock_call = False
        self.forget()

    def forget(self) -> None:
        # Whether an annotation has anything to do: the one test that it makes while idle.
        self.on = False
        self.open_ranges = 0
        self.running: list[Recorder] = []
        # Each thread's innermost recorder.
        self.by_thread: dict[int, Recorder] = {}
        # Whether any recorder wants to hear of module calls.
        self.watching = False

    def refresh(self) -> None:
        self.by_thread = {recorder.thread: recorder for recorder in self.running}
        self.on = self.enabled and bool(self.running or self.nvtx or self.open_ranges)
        self.watching = self.enabled and any(recorder.detail for recorder in self.running)

    def here(self) -> "Recorder | None":
        """The recorder of this thread, or of the backward pass that this autograd thread works for."""
        recorder = self.by_thread.get(get_ident())
        if recorder is None and self.running and torch_private.in_backward():
            return next((r for r in reversed(self.running) if r.backward_depth or r.backward_rows), None)
        return recorder


board = Switchboard()

# A forked dataloader worker inherits the patches, which then find no recorder.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=board.forget)


def switched_off() -> bool:
    return not board.enabled or os.environ.get("TREEPROF") == "0"
