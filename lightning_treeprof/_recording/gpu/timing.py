"""A session's dealings with its accelerator. Outside sampled steps and reports it makes no call to it."""

from collections.abc import Callable

import torch

from ..._faults import Faults
from .. import torch_private
from ..detail import Listener
from ..nodes import Node
from ..sampling import Mode
from ..sums.ledger import Ledger
from ..timeline import Clock
from . import devices
from .habits import HeldClock, Rehearsal
from .held import HeldStep

_MEMORY_PERIOD_NS = 60_000_000_000


class GpuTiming:
    def __init__(self, locate: Callable[[], torch.device], clock: Clock, faults: Faults) -> None:
        # From each phase's latest measurement; asking the allocator at every mark is slow.
        self.left_bytes: dict[str, dict[Node, int]] = {}
        self.notes: dict[str, None] = {}
        self.where = torch.device("cpu")
        self._locate = locate
        self._clock = clock
        self._faults = faults
        self._held: HeldClock | None = None
        self._pending: list[tuple[HeldStep, tuple[str, bool] | None]] = []
        self._memory_due: dict[str, int] = {}

    @property
    def name(self) -> str | None:
        return self._held.device.name if self._held else None

    def peak_bytes(self) -> int | None:
        with self._faults.guard("reading GPU memory"):
            return self._held.device.peak_bytes() if self._held else None
        return None

    def _find_device(self) -> None:
        """Asked at each sample, since a model can be moved after profiling starts."""
        where = self._locate()
        if where != self.where:
            self.where, self._held, self._pending = where, None, []
            with self._faults.guard("GPU timing"):
                device = devices.open_device(where)
                self._held = HeldClock(device, self._clock) if device else None
        if where.type not in ("cpu", "meta") and self._held is None:
            self.notes[f"There is no device clock for {where.type}, so all times are the host's."] = None

    def on_cuda(self) -> bool:
        self._find_device()
        return self.where.type == "cuda"

    def can_hold(self) -> bool:
        self._find_device()
        if self._held is None:
            return False
        if torch_private.profiler_is_running():
            self.notes["GPU time is not sampled while torch's profiler runs."] = None
            return False
        return not self._held.device.is_capturing()

    def listeners(self, mode: Mode, phase: str) -> list[Listener]:
        if self._held is None:
            return []
        if mode is Mode.HELD:
            return [HeldStep(self._held, phase)]
        left_bytes: dict[Node, int] | None = None
        if (now := self._clock()) >= self._memory_due.get(phase, now):
            self._memory_due[phase] = now + _MEMORY_PERIOD_NS
            left_bytes = self.left_bytes[phase] = {}
        return [Rehearsal(self._held, phase, left_bytes)]

    def queue(self, step: HeldStep, stratum: tuple[str, bool] | None) -> None:
        """Keep a step until the GPU has run it. Without a stratum, only its events are wanted back."""
        self._pending.append((step, stratum))

    def collect(self, ledger: Ledger, *, wait: bool) -> None:
        while self._pending and self._pending[0][0].is_done(wait=wait):
            step, stratum = self._pending.pop(0)
            reading = step.read()
            if stratum is None:
                continue
            ledger.add_reading(*stratum, reading)
            if reading.used_other_queue:
                note = "Rows that ran on a side stream or in a CUDA graph capture have no GPU time."
                self.notes[note] = None

    def new_epoch(self) -> None:
        self.notes = {note: None for note in self.notes if self._held is None}
        self._pending = [(step, None) for step, _ in self._pending]
