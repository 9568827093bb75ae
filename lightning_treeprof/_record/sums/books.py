"""Enters each finished step in the ledger, and what profiling it cost in the budget."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from ..._report.model import Compilation
from ..._windows import Ops, Window
from ..detail import Listener
from ..gpu.held import HeldStep
from ..gpu.timing import GpuTiming
from ..nodes import COMPILE, GC, PROFILER, Label, Shape
from ..ops.recorder import OpsRecorder
from ..sampling import Mode, Sampler
from ..timeline import Cells, Timeline
from .ledger import Ledger
from .patterns import Pattern, TapedStep
from .tally import merge

# A longer collection can outlast a hold, and be taken for a synchronization.
_LONG_COLLECTION_NS = 2_000_000
# The most that cache misses are taken to multiply the cost of a mark by.
_COLDEST = 12


@dataclass(slots=True)
class Step:
    phase: str  # as the adapter named it: what windows count
    booked: str  # the same, or warm-up
    index: int
    mode: Mode | None = None
    window: Window | None = None
    detailed: bool = False
    alone: bool = False
    planning_ns: int = 0
    listeners: list[Listener] = field(default_factory=list)


class Books:
    def __init__(self, shape: Shape, sampler: Sampler, gpu: GpuTiming, ops: OpsRecorder) -> None:
        self.ledger = Ledger(shape.root, epoch=0)
        self.overhead_ns = 0.0
        self._sampler = sampler
        self._gpu = gpu
        self._ops = ops
        self._own, self._gc, self._compile = (shape.child(shape.root, x) for x in (PROFILER, GC, COMPILE))
        self._hot_call_ns = _cost_of_a_call()
        self._sampled_call_ns = math.inf

    def new_epoch(self, epoch: int) -> None:
        self.ledger = Ledger(self.ledger.root, epoch)
        self.overhead_ns = 0.0

    def _measure(self, cells: Cells, step: Step | None = None) -> tuple[int, float]:
        """The cells' duration, and what profiling them cost, which is spent here."""
        ns = calls = 0
        for cell in cells.values():
            ns += cell.self_ns
            calls += cell.calls
        own = cells.get(self._own)
        own_ns = own.self_ns if own else 0
        detailed = step is not None and step.detailed
        if step is not None and step.mode is Mode.HOST and step.booked == step.phase and calls:
            self._sampled_call_ns = min(1.1 * self._sampled_call_ns, own_ns / calls)
        cost = own_ns + (calls * self._hot_call_ns if detailed else self._cost_of_marks(calls, ns))
        self._spend(cost)
        return ns, cost

    def _cost_of_marks(self, calls: int, ns: float) -> float:
        """An ordinary step's marks are too brief to time, and most of their cost is cache misses.

        In benchmarks a call costs half of what one does in a sampled step, which is timed, or all of
        it where the host's work is launching kernels. A short step evicts little, and so costs less.
        """
        hot = self._hot_call_ns
        sampled = 0 if self._sampled_call_ns == math.inf else self._sampled_call_ns
        cold = min(sampled * (1 if self._gpu.name else 0.5), _COLDEST * hot)
        return max(calls * hot, min(calls * cold, calls * 3 * hot + 0.01 * ns))

    def _spend(self, ns: float) -> None:
        self.overhead_ns += ns
        self._sampler.spend(ns)

    def add_between(self, cells: Cells) -> None:
        self._measure(cells)
        self.ledger.add_between(cells)

    def add_alike(self, phase: str, pattern: Pattern, taped: Sequence[TapedStep]) -> None:
        ns = sum(times[-1] - times[0] for _, times, _, _ in taped) / len(taped)
        self._spend(len(taped) * self._cost_of_marks(pattern.calls, ns))
        self.ledger.add_alike(phase, pattern, taped)

    def drop_step(self, step: Step, cells: Cells) -> None:
        self.add_between(cells)
        if isinstance(step.window, Ops):
            self._ops.drop_step()
        if held := _held(step):
            self._gpu.queue(held, None)

    def add_step(
        self, step: Step, cells: Cells, samples: int | None, stepped: bool, recompiled: bool
    ) -> float:
        """Returns what profiling the step cost."""
        ledger, phase = self.ledger, step.booked
        ns, cost = self._measure(cells, step)
        compiling = cells.get(self._compile)
        if compiling is not None:
            ledger.add_compilation(Compilation(phase, step.index, compiling.self_ns, recompiled))
        # Warm-up is already kept apart, and a run's only step has no others to distort.
        probed = step.window is not None or (step.mode is Mode.HELD and phase != "warmup" and not step.alone)
        plain = merge(cells, {}, plain=True) if step.detailed else cells
        ledger.add_step("probed" if probed else phase, step.index, plain, ns, samples)
        ledger.count(phase, stepped)
        if step.detailed:
            cost = self._add_detail(step, cells, stepped, ns, cost)
        self._sampler.done(ns, stepped, ordinary=not probed and compiling is None)
        return cost

    def _add_detail(self, step: Step, cells: Cells, stepped: bool, ns: int, cost: float) -> float:
        if isinstance(step.window, Ops):
            self._ops.add_step(step.phase, cells)
        elif step.window is None:
            self.ledger.add_sample(step.booked, stepped, cells, held=step.mode is Mode.HELD)
        if (held := _held(step)) is None:
            return cost
        collection = cells.get(self._gc)
        is_sound = collection is None or collection.max_ns < _LONG_COLLECTION_NS or not held.watched
        self._gpu.queue(held, (step.booked, stepped) if is_sound else None)
        # Spins cost time only so far as they made the step longer, on the host or on the GPU.
        overrun = max(ns, held.expected_ns + held.spun_ns) - (self._sampler.typical_step_ns or ns)
        extra = min(max(0.0, overrun - cost), held.spun_ns)
        self._spend(extra)
        return cost + extra

    def with_open_step(self, step: Step, cells: Cells) -> Ledger:
        """A ledger as if the running step, a run's only one, ended here."""
        ledger = self.ledger.copy()
        ns = sum(cell.self_ns for cell in cells.values())
        ledger.add_step(
            step.phase if step.window is None else "probed", 0, merge(cells, {}, plain=True), ns, None
        )
        ledger.count(step.phase, False)
        ledger.add_sample(step.phase, False, cells, held=False)
        return ledger


def _held(step: Step) -> HeldStep | None:
    return next((listener for listener in step.listeners if isinstance(listener, HeldStep)), None)


@cache
def _cost_of_a_call() -> float:
    """What marking one call costs on this machine, with warm caches."""
    timeline, label, calls = Timeline(time.perf_counter_ns, Shape()), Label("calibration", "region"), 50
    rounds = []
    for _ in range(5):
        start = time.perf_counter_ns()
        for _ in range(calls):
            timeline.open(label)
            timeline.close(label)
        rounds.append((time.perf_counter_ns() - start) / calls)
    # Half of the cost lies in the layers above the timeline.
    return 2 * min(rounds)
