"""Finds the GPUs that a job uses, and makes the calls that timing one takes."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from ... import _torch_private as torch_private
from ..._faults import is_from_signal


class Device:
    """One CUDA device. The timed queue is the stream that was current at the last `bind`."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.name = torch.cuda.get_device_name(index)
        self.bind()

    def bind(self) -> None:
        self._stream = torch.cuda.current_stream(self.index)
        self._stream_id = self._stream.cuda_stream
        self._is_current = torch.cuda.current_device() == self.index

    def _selected(self) -> AbstractContextManager[object]:
        """Calls that act on the current device must not open a context on another one."""
        return nullcontext() if self._is_current else torch.cuda.device(self.index)

    def on_timed_queue(self) -> bool:
        """Whether work launched now would run there, and not be recorded into a graph."""
        return torch_private.current_stream_id(self.index) == self._stream_id and not self.is_capturing()

    def is_capturing(self) -> bool:
        if self._is_current:
            return torch.cuda.is_current_stream_capturing()
        with self._selected():
            return torch.cuda.is_current_stream_capturing()

    def stamp(self, event: Any | None) -> Any:
        """Queue a timestamp, reusing `event` if given, and return its event."""
        if event is None:
            event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def reached(self, event: Any) -> bool:
        if self._is_current:
            return bool(event.query())
        with self._selected():
            return bool(event.query())

    def wait(self, event: Any) -> None:
        with self._selected():
            event.synchronize()

    def elapsed_ns(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) * 1e6

    def is_idle(self) -> bool:
        with self._selected():
            return self._stream.query()

    def spin(self, cycles: int) -> None:
        """Queue work that does nothing for this many clock cycles."""
        with self._selected():
            torch_private.spin(cycles)

    def allocated(self) -> tuple[int, int] | None:
        """The bytes in tensors now, and how many allocations there have ever been."""
        if not (stats := self._allocator_stats()):
            return None
        return stats["allocated_bytes"]["all"]["current"], stats["allocation"]["all"]["allocated"]

    def peak_bytes(self) -> int | None:
        stats = self._allocator_stats()
        return stats["allocated_bytes"]["all"]["peak"] if stats else None

    def _allocator_stats(self) -> Any:
        try:
            return torch_private.allocator_stats(self.index)
        except RuntimeError as error:  # A pluggable allocator keeps none.
            if is_from_signal(error):
                raise
            return None


def locate(model: nn.Module | None) -> list[torch.device]:
    """The accelerators that the model's work runs on, found without opening a context anywhere."""
    in_use = [torch.device("cuda", index) for index in torch_private.cuda_devices_in_use()]
    found: dict[torch.device, None] = {}
    for tensor in itertools.chain(model.parameters(), model.buffers()) if model is not None else ():
        found[tensor.device] = None
        if len(in_use) <= (tensor.device.type == "cuda"):
            break  # There is no other GPU to find.
    return [device for device in found if device.type not in ("cpu", "meta")] if found else in_use


def open_device(where: torch.device) -> Device | None:
    if where.type != "cuda" or not torch_private.can_spin():
        return None
    return Device(torch.cuda.current_device() if where.index is None else where.index)


def one_in_use() -> AbstractContextManager[object]:
    """Selects a GPU that the job uses. A call that acts on the current one would open a context there."""
    in_use = torch_private.cuda_devices_in_use()
    return (
        torch.cuda.device(in_use[0])
        if in_use and torch.cuda.current_device() not in in_use
        else nullcontext()
    )


def synchronize() -> None:
    """Wait for the GPUs that the job uses."""
    for index in torch_private.cuda_devices_in_use():
        with torch.cuda.device(index):
            if torch.cuda.is_current_stream_capturing():
                return
            torch.cuda.synchronize()
