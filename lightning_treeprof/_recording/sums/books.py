"""Enters each finished step in the ledger, and what profiling it cost in the budget."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..._record.model import Compilation
from ..._windows import Ops, Window
from ..detail import Listener
from ..gpu.held import HeldStep
from ..gpu.timing import GpuTiming
from ..nodes import COMPILE, GC, PROFILER, Shape
from ..ops.recorder import OpsRecorder
from ..sampling import Mode, Sampler
from ..timeline import Cells
from .ledger import Ledger
from .overhead import Hold, Overhead
from .patterns import Pattern, TapedStep
from .tally import without_modules

# A longer collection can outlast a hold, and be taken for a synchronization.
_LONG_COLLECTION_NS = 2_000_000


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
        self.overhead = Overhead()
        self._sampler = sampler
        self._gpu = gpu
        self._ops = ops
        self._own, self._gc, self._compile = (shape.child(shape.root, x) for x in (PROFILER, GC, COMPILE))

    def new_epoch(self, epoch: int) -> None:
        self.ledger = Ledger(self.ledger.root, epoch)
        self.overhead.costs.clear()

    def _measure(self, phase: str, cells: Cells, *, detailed: bool = False) -> tuple[int, float]:
        """The cells' duration, and what profiling them cost, which is spent here."""
        ns = calls = 0
        for cell in cells.values():
            ns += cell.self_ns
            calls += cell.calls
        cost = calls * self.overhead.call_ns if detailed else self.overhead.of_marks(calls, ns)
        if own := cells.get(self._own):
            cost += own.self_ns
        self._spend(phase, cost)
        return ns, cost

    def _spend(self, phase: str, ns: float) -> None:
        self.overhead.costs[phase] += ns
        self._sampler.spend(ns)

    def add_between(self, cells: Cells) -> None:
        self._measure("between", cells)
        self.ledger.add_between(cells)

    def add_alike(self, phase: str, pattern: Pattern, taped: Sequence[TapedStep]) -> None:
        ns = sum(times[-1] - times[0] for _, times, _, _ in taped) / len(taped)
        self._spend(phase, len(taped) * self.overhead.of_marks(pattern.calls, ns))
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
        ns, cost = self._measure(phase, cells, detailed=step.detailed)
        compiling = cells.get(self._compile)
        if compiling is not None:
            ledger.add_compilation(Compilation(phase, step.index, compiling.self_ns, recompiled))
        # Warm-up is already kept apart, and a run's only step has no others to distort.
        probed = step.window is not None or (step.mode is Mode.HELD and phase != "warmup" and not step.alone)
        plain = without_modules(cells, {}) if step.detailed else cells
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
        self._spend(step.booked, extra)
        self.overhead.holds[step.booked] = Hold(held.expected_ns, held.spun_ns, cost + extra)
        return cost + extra

    def with_open_step(self, step: Step, cells: Cells) -> Ledger:
        """A ledger as if the running step, a run's only one, ended here."""
        ledger = self.ledger.copy()
        ns = sum(cell.self_ns for cell in cells.values())
        phase = step.phase if step.window is None else "probed"
        ledger.add_step(phase, 0, without_modules(cells, {}), ns, None)
        ledger.count(step.phase, False)
        ledger.add_sample(step.phase, False, cells, held=False)
        return ledger


def _held(step: Step) -> HeldStep | None:
    return next((listener for listener in step.listeners if isinstance(listener, HeldStep)), None)
