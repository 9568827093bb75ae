"""One run: its steps and epochs, from which records come. The adapters drive it."""

import contextlib
import time
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any, Protocol

import torch
from msgspec.structs import replace

from .._faults import Faults
from .._options import Options
from .._record import format1
from .._record.model import MAIN_PHASE, Record
from .._windows import Capture, Ops
from . import notes, patches, pauses
from .backward import run_in_autograd_thread
from .catalog import Catalog
from .detail import Detail
from .gpu.timing import GpuTiming
from .interim import Interim
from .nsight.nvtx import StepRanges
from .ops.recorder import OpsRecorder
from .ranks import Ranks
from .recorder import Recorder
from .sampling import Sampler
from .schedule import Schedule
from .sums.books import Books, Step
from .sums.ledger import Ledger
from .sums.streak import Streak

# Work between two steps that takes longer than this is not left to pass for part of the second.
_BRIEF_NS = 500_000


class Outlet(Protocol):
    """Where a session's records go. It gives them back with what it adds."""

    waiting: bool

    def publish(self, record: Record, *, closing: bool) -> Record: ...
    def preview(self, record: Record) -> Record: ...
    def poll(self) -> None: ...


class Session:
    """Its methods do not raise: after a fault it warns, uninstalls, and does nothing more."""

    def __init__(
        self,
        options: Options,
        stage: str,
        ranks: Ranks,
        outlet: Outlet,
        faults: Faults,
        catalog: Catalog,
        locate: Callable[[], torch.device],
    ) -> None:
        clock = perf_counter_ns
        self.recorder = Recorder(
            clock, faults, distributed=ranks.distributed, times_optimizers=stage == "loop"
        )
        self.timeline = self.recorder.timeline
        self.running = False
        self.step: Step | None = None
        self.workers: int | None = None
        self.notes: list[str] = []
        self._options = options
        self._stage = stage
        self._ranks = ranks
        self._outlet = outlet
        self._faults = faults
        self._catalog = catalog
        self._started = time.time()
        self._gpu = GpuTiming(locate, clock, faults)
        self._ops = OpsRecorder(self.timeline.shape)
        self._sampler = Sampler(options.max_overhead, options.every_n_steps)
        self._books = Books(self.timeline.shape, self._sampler, self._gpu, self._ops)
        self.schedule = Schedule(options.windows, ranks.rank, self._ops, faults)
        self._streak = Streak(self.timeline, self._books, self._sampler)
        self.timeline.on_catch_up = self._catch_up
        self._step_ended = clock()
        self._interim = Interim(options.report_every, MAIN_PHASE[stage], self._step_ended)

    def start(self, waits: Sequence[patches.Wait] = ()) -> None:
        self.running = True
        try:
            patches.install(self.recorder, waits)
            # Installing may have imported Dynamo, which training would have done anyway.
            self.timeline.cut(self.timeline.clock())
        except Exception as error:
            self.abort(error)

    def warn_unreached(self, phases: Sequence[str]) -> None:
        if not self.recorder.broken:
            self.schedule.warn_unreached(phases)

    def abort(self, error: Exception | None) -> None:
        self.recorder.broken = True
        with contextlib.suppress(Exception):
            self.stop()
        if error is not None:
            self._faults.report("profiling", error)

    def stop(self) -> None:
        if not self.running:
            return
        self.running = False
        self.timeline.tape = None
        try:
            step, self.step = self.step, None
            if step is not None and step.detailed:
                self._end_detail(step)
        finally:
            patches.uninstall(self.recorder)
            self.schedule.close()

    def begin_step(
        self,
        phase: str,
        *,
        first: bool = False,
        last: bool = False,
        follows: bool = False,
        alone: bool = False,
    ) -> None:
        """Start a step. `follows`: straight after another. `alone`: it may be all that there is."""
        if not self.running:
            return
        try:
            timeline = self.timeline
            since = self._step_ended if follows else timeline.clock()
            self.step = step = self._plan(phase, first, last, alone)
            now = timeline.charge(since)
            if not follows or now - since > _BRIEF_NS:
                self._books.add_between(timeline.cut(now))
            if step.mode is not None or step.window is not None or self._options.nvtx:
                self._begin_detail(step)
                timeline.observe(now)
            else:
                self._begin_streak(step, now)
        except Exception as error:
            self.abort(error)

    def _begin_streak(self, step: Step, now: int) -> None:
        if step.booked != step.phase or self._outlet.waiting or not self.schedule.is_over:
            return
        self._streak.begin(now, self._interim.quiet_ahead(Streak.LONGEST), self._interim.deadline)
        self.timeline.charge(now)

    def continue_streak(self, samples: int | None) -> bool:
        """End a step and begin the next in one, if the streak allows. Else, end and begin them apart."""
        if not self._streak.extend(self.recorder.stepped, samples):
            return False
        self.recorder.stepped = False
        if not pauses.compile_listeners:
            pauses.listen_for_compilation()
        return True

    def _catch_up(self, tape: list[Any]) -> None:
        """Something in mid-step needs the timeline as it is now."""
        since = self.timeline.clock()
        self._settle_streak(tape)
        self.timeline.charge(since)

    def _settle_streak(self, tape: list[Any]) -> None:
        if (step := self.step) is not None:
            self._count(step, self._streak.settle(step, tape))

    def _count(self, step: Step, stepped: list[bool]) -> None:
        """For each finished step, whether it stepped an optimizer."""
        self.schedule.after_steps(step.phase, len(stepped), sum(stepped))
        self._interim.count(step.phase, len(stepped))

    def _plan(self, phase: str, first: bool, last: bool, alone: bool) -> Step:
        if self._outlet.waiting:
            self._outlet.poll()
        if self._interim.is_due(phase, self.timeline.last):
            self._publish(self._record(self._books.ledger, complete=False), closing=False)
        pauses.listen_for_compilation()
        self.recorder.stepped = self.recorder.recompiled = False
        index = self.schedule.counts[phase]
        step = Step(
            phase, "warmup" if phase == "train" and index < self._options.warmup_steps else phase, index
        )
        if self.schedule.windows:
            step.window = self.schedule.before_step(phase, on_cuda=self._gpu.on_cuda)
        wanted = self._sampler.wants(phase if alone else step.booked, first=first, last=last)
        if (wanted or alone) and step.window is None:
            since = self.timeline.clock()
            can_hold = self._gpu.can_hold() and not self._options.nvtx
            if can_hold:
                self._gpu.collect(self._books.ledger, wait=False)
            step.mode = self._sampler.mode(can_hold=can_hold, last=last, alone=alone)
            step.planning_ns = self.timeline.clock() - since
        return step

    def _begin_detail(self, step: Step) -> None:
        step.detailed = True
        title = f"step {step.index}" if step.phase == "train" else f"{step.phase} step {step.index}"
        if isinstance(step.window, Ops):
            step.listeners.append(self._ops.listener(step.phase, title))
        if self._options.nvtx or isinstance(step.window, Capture):
            step.listeners.append(StepRanges(title))
            self.recorder.tracing = True
        elif step.mode is not None:
            step.listeners += self._gpu.listeners(step.mode, step.phase)
        self.recorder.set_detail(Detail(self.timeline, self._catalog, step.listeners))

    def _end_detail(self, step: Step) -> None:
        self.recorder.set_detail(None)
        self.recorder.tracing = False
        for listener in step.listeners:
            listener.end()
            if isinstance(listener, StepRanges) and listener.open_elsewhere and self._gpu.on_cuda():
                run_in_autograd_thread(self._gpu.where, listener.close_here)

    def end_step(self, *, counted: bool = True, samples: int | None = None, alone: bool = False) -> None:
        """End the step. One not `counted`, such as a fetch that found no batch, goes to `between`."""
        step, recorder, timeline = self.step, self.recorder, self.timeline
        if step is None or not self.running:
            return
        if recorder.broken:
            self.abort(None)
            return
        try:
            self._step_ended = now = timeline.clock()
            if (tape := timeline.tape) is not None:
                timeline.tape = None
                self._settle_streak(tape)
            cells = timeline.cut(now)
            self.step = None
            if step.detailed:
                self._end_detail(step)
            if not counted:
                self._books.drop_step(step, cells)
                return
            if alone:
                step.booked, step.alone = step.phase, True
            cost = self._books.add_step(step, cells, samples, recorder.stepped, recorder.recompiled)
            if step.mode is not None and step.booked == step.phase:
                self._sampler.took(step.mode, cost + step.planning_ns + timeline.clock() - now)
            elif step.mode is not None:
                self._sampler.forget_sample()
            self._count(step, [recorder.stepped])
        except Exception as error:
            self.abort(error)

    def leave_steps(self) -> None:
        """After `end_step`, when no step follows at once."""
        self.timeline.charge(self._step_ended)

    @property
    def epoch(self) -> int:
        return self._books.ledger.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._books.ledger.epoch = epoch

    @property
    def has_steps(self) -> bool:
        return self._books.ledger.has_steps

    def close_epoch(self, *, complete: bool) -> Record | None:
        """Write the epoch and start the next. No step may be open."""
        if not self.running:
            return None
        try:
            timeline, books = self.timeline, self._books
            since = timeline.clock()
            self.schedule.close(only_ops=True)
            with self._faults.guard("GPU timing"):
                # After an error the GPU may never finish: a collective could be waiting for a dead rank.
                self._gpu.collect(books.ledger, wait=complete)
            now = timeline.charge(since)
            books.add_between(timeline.cut(now))
            record = self._record(books.ledger, complete=complete)
            self._new_epoch(record.epoch + 1, record.wall_ns)
            record = self._publish(record, closing=True)
            timeline.charge(now)
        except Exception as error:
            self.abort(error)
            return None
        return record

    def drop_epoch(self) -> None:
        self.schedule.close(only_ops=True)
        self.timeline.cut(self.timeline.clock())
        self._new_epoch(self.epoch, 0)

    def _new_epoch(self, epoch: int, last_wall_ns: int) -> None:
        self._books.new_epoch(epoch)
        self._sampler.new_epoch(last_wall_ns)
        self._gpu.new_epoch()
        self._ops.clear()
        self.recorder.other_threads.clear()
        self._interim.restart(self.timeline.last)

    def so_far(self, *, alone: bool = False) -> Record:
        """The running epoch, unwritten. With `alone`, the open step counts as one."""
        self.timeline.catch_up()
        now = self.timeline.clock()
        cells = self.timeline.peek(now)
        if alone and self.step is not None:
            ledger = self._books.with_open_step(self.step, cells)
        else:
            self._gpu.collect(self._books.ledger, wait=False)
            ledger = self._books.ledger.copy()
            ledger.add_between(cells)
        record = self._outlet.preview(self._record(ledger, complete=False))
        self.timeline.charge(now)
        return record

    def _publish(self, record: Record, *, closing: bool) -> Record:
        record = self._outlet.publish(record, closing=closing)
        self._interim.restart(self.timeline.clock())
        return record

    def _record(self, ledger: Ledger, *, complete: bool) -> Record:
        trees = ledger.trees(self._gpu.left_bytes) + self._ops.trees(ledger.epoch)
        phase = MAIN_PHASE[self._stage]
        steps = sum(tree.steps for tree in trees if (tree.phase, tree.tree) == (phase, "steps"))
        trees += filter(None, [self.recorder.other_threads.tree(phase, steps, ledger.epoch)])
        old = format1.Record(
            stage=self._stage,
            run_id=self._ranks.run_id,
            epoch=ledger.epoch,
            rank=self._ranks.rank,
            world_size=self._ranks.world_size,
            complete=complete,
            started=self._started,
            trees=tuple(trees),
            model=self._catalog.model_name,
            device=self._gpu.name,
            overhead_ns=self._books.overhead.stated_ns(ledger),
            peak_bytes=self._gpu.peak_bytes(),
            workers=self.workers,
            view=self._options.view,
            slow_steps=tuple(ledger.slow_steps()),
            compilations=tuple(ledger.compilations),
            trace=self._ops.trace,
        )
        record = format1.migrate(old)
        general = notes.about(
            record, self._options, forced=self._sampler.forced, overflowed=self.timeline.shape.overflowed
        )
        return replace(record, notes=(*self.notes, *self._gpu.notes, *self._ops.notes, *general))
