"""Decides which steps to follow for memory, and reports what they showed."""

import logging
from collections.abc import Sequence

import torch

from ..._events.log import Observer
from ..._events.stats import Timings
from ..._events.step import Mode, Step
from ..._record.model import MemoryReading, OutOfMemory
from ..._render.lines import plain
from ..._render.memory import failure_lines
from ..._torch_private import memory as private
from ..base import Collector, Context, Draft, Need
from .allocator import AllocatorRecording
from .blocks import Block, Holdings, alive
from .failures import Failures, watch_allocator
from .peak import Peak
from .readings import Readings, gpu_usage, resident_bytes
from .recording import FOLLOWING, Recording
from .state import State
from .tensors import TensorRecording

# Sampled steps serve too while there is no result that holds, but only this many of them.
_BORROWED_STEPS = 4
_REFRESH_NS = 300_000_000_000
_USERS_HISTORY = (
    "The allocator's history is being recorded, so memory is only what tensors were seen to hold."
)


class MemoryCollector(Collector):
    only_counts = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._state = State(context)
        self._devices: Sequence[torch.device] = ()
        self._gpu: int | None = None
        self._device_bytes: int | None = None
        self._recording: Recording | None = None
        self._borrowed = 0
        self._peak: Peak | None = None
        self._note: str | None = None
        self._readings = Readings()
        self._failures = Failures(context)
        self._has_stepped = False
        context.undo.callback(self._stop_recording)

    def _stop_recording(self) -> None:
        if self._recording is not None:
            self._recording.stop()

    def _locate(self) -> None:
        if (devices := self.context.devices()) == self._devices:
            return
        self._gpu = self._device_bytes = None
        if len(devices) == 1 and devices[0].type == "cuda" and torch.cuda.is_available():
            self._gpu = torch.cuda.current_device() if devices[0].index is None else devices[0].index
            self._device_bytes = torch.cuda.get_device_properties(self._gpu).total_memory
            if private.can_record():
                watch_allocator()
        self._devices = devices

    def wants_first_step(self) -> bool:
        self._locate()
        return self._gpu is not None

    def poll(self, step: Step) -> None:
        if not self._readings.series():
            self._locate()
        if self._failures.found:  # The job has survived it.
            self._failures.forget()
        usage = gpu_usage(self._gpu)
        reading = MemoryReading(step.index, usage.allocated, resident_bytes(), usage.requested)
        self._readings.add(reading)
        if self._peak is not None:
            self._peak.compare(reading, usage.peak)

    def observe(self, step: Step) -> Observer | None:
        self._recording = None
        if step.loop != self.context.main_phase or not (self in step.inspectors or self._borrows(step)):
            return None
        with self.context.log.faults.guard(FOLLOWING):
            self._locate()
            if self.context.log.pauses.compilations:
                self._state.search_for_optimizers()
            self._recording = self._new_recording(step)
            self._recording.start()
            return self._recording
        self._stop_recording()
        return None

    def _borrows(self, step: Step) -> bool:
        """Following a sampled step costs it no time that is not booked to the profiler."""
        if not (step.sole or step.mode is Mode.HOST):
            return False
        peak = self._peak
        is_wanted = peak is None or step.sole or peak.optimizer_entries != self._state.optimizer_entries()
        self._borrowed += is_wanted
        return is_wanted and self._borrowed <= _BORROWED_STEPS

    def _new_recording(self, step: Step) -> Recording:
        self._note = None
        if self._gpu is not None and private.can_record():
            if not private.is_recording():
                return AllocatorRecording(self.context, self._state, step, self._gpu)
            self._note = _USERS_HISTORY
        return TensorRecording(self.context, self._state, step, self._devices)

    def finish(self, step: Step, timings: Timings, usual_ns: float, cost_ns: float) -> float:
        recording, self._recording = self._recording, None
        if recording is None:
            return 0.0
        with self.context.log.faults.guard(FOLLOWING):
            if (blocks := recording.blocks()) is not None:
                self._take_in(recording, blocks)
            self._note = recording.note or self._note
        return recording.hidden_cost_ns

    def _take_in(self, recording: Recording, blocks: list[Block]) -> None:
        step, epoch = recording.step, self.context.log.epoch
        if error := self._failures.new_error(on_gpu=self._gpu is not None):
            held = Holdings.of(alive(blocks, recording.failed_at()))
            memory = recording.summary(held, epoch)
            self._announce(self._failures.add_followed(error, step, recording.raised_in, memory))
        if step.counted and self._is_typical(step):
            self._peak = Peak(recording, blocks, epoch, self._peak)

    def _is_typical(self, step: Step) -> bool:
        """Under accumulation, the batch that steps the optimizer has the gradients and its work too."""
        peak = self._peak
        if peak is None or step.stepped or not peak.stepped:
            return True
        return peak.optimizer_entries != self._state.optimizer_entries()

    def wants_inspection(self, step: Step) -> Need:
        self._has_stepped |= step.stepped
        if step.loop != self.context.main_phase or (self._has_stepped and not step.stepped):
            return Need.NONE
        if (peak := self._peak) is None or peak.is_outdated or (step.stepped and not peak.stepped):
            return Need.URGENT
        if peak.optimizer_entries != self._state.optimizer_entries():
            return Need.URGENT
        return Need.REFRESH if step.end_ns - peak.taken_at > _REFRESH_NS else Need.NONE

    def flush(self, *, wait: bool) -> None:
        with self.context.log.faults.guard("explaining the lack of memory"):
            if error := self._failures.new_error(on_gpu=self._gpu is not None):
                self._locate()
                self._state.search_for_optimizers()
                peak, series = self._peak, self._readings.series()
                carried = peak.carried(series[-1] if series else None) if peak else 0
                census, places = self._state.census(), peak.places if peak else {}
                self._announce(self._failures.add_unfollowed(error, census, self._gpu, carried, places))

    def _announce(self, failure: OutOfMemory) -> None:
        """A run that fails prints no report, and may have no folder."""
        text = plain(failure_lines(failure, self._device_bytes))
        logging.getLogger("lightning_treeprof").warning("treeprof: %s", text)

    def report(self, draft: Draft) -> None:
        peak = self._peak if self._peak and self._peak.memory.total else None
        draft.fields.update(
            device_bytes=self._device_bytes,
            memory=peak.memory if peak else None,
            memory_readings=self._readings.series(),
            out_of_memory=self._failures.found,
        )
        draft.notes += filter(None, [self._note])
        for tree in draft.sampled:
            if peak and tree.phase == self.context.main_phase:
                peak.add_columns(tree)

    def new_epoch(self) -> None:
        self._readings.new_epoch()
        self._failures.forget()
