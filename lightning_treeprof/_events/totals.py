"""An epoch's finished steps, sorted into phases."""

from collections import Counter

from msgspec.structs import replace

from .._record.model import Compilation
from .labels import PROFILER
from .stats import Histogram, Stats, Timings, merge
from .step import Mode, Step
from .trend import KeptSteps

_SLOW_STEPS_KEPT = 3
_COMPILATIONS_KEPT = 20


class Phase:
    """Every step of one phase, without modules."""

    def __init__(self) -> None:
        self.stats = Stats()
        self.lengths = Histogram()
        self.samples: int | None = 0
        self.tokens: int | None = 0
        self.slowest: list[tuple[int, int, Timings]] = []  # length, index, timings
        self.kept = KeptSteps()

    def copy(self) -> "Phase":
        twin = Phase()
        twin.stats, twin.lengths = self.stats.copy(), Histogram(self.lengths)
        twin.samples, twin.tokens, twin.slowest = self.samples, self.tokens, list(self.slowest)
        twin.kept = self.kept
        return twin

    def add(self, step: Step, timings: Timings) -> None:
        ns = self.stats.add(timings)
        self.lengths.add(ns)
        self.samples = None if step.samples is None or self.samples is None else self.samples + step.samples
        self.tokens = None if step.tokens is None or self.tokens is None else self.tokens + step.tokens
        self.kept = self.kept.offered(step.index, timings)
        slowest = self.slowest
        if len(slowest) < _SLOW_STEPS_KEPT or ns > slowest[-1][0]:
            slowest.append((ns, step.index, timings))
            slowest.sort(key=lambda entry: -entry[0])
            del slowest[_SLOW_STEPS_KEPT:]


class Totals:
    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.phases: dict[str, Phase] = {}
        self.between: Timings = {}
        # Steps that step an optimizer differ from those that only accumulate, so they are kept apart.
        self.counts: Counter[tuple[str, bool]] = Counter()
        self.sampled: dict[tuple[str, bool, Mode], Stats] = {}
        self.compilations: tuple[Compilation, ...] = ()
        # By the phase that they were planned in: the calls that only observed steps see, and the profiler's
        # own time in probed steps.
        self.module_calls: Counter[str] = Counter()
        self.probed_own_ns: Counter[str] = Counter()

    def copy(self) -> "Totals":
        """A twin that can take steps without changing this one."""
        twin = Totals(self.epoch)
        twin.phases = {name: phase.copy() for name, phase in self.phases.items()}
        twin.between = merge(self.between, {})
        twin.counts, twin.module_calls = self.counts.copy(), self.module_calls.copy()
        twin.probed_own_ns = self.probed_own_ns.copy()
        twin.sampled, twin.compilations = dict(self.sampled), self.compilations
        return twin

    def add_between(self, timings: Timings) -> None:
        merge(timings, self.between, without_modules=True)

    def add_step(self, step: Step, timings: Timings) -> None:
        name = step.phase
        self.counts[name, step.stepped] += 1
        if step.observed:
            if step.window is None and step.mode is not Mode.INSPECT:
                key = name, step.stepped, step.mode or Mode.HOST
                stats = self.sampled[key] = self.sampled[key].copy() if key in self.sampled else Stats()
                stats.add(timings)
            self.module_calls[name] += sum(t.calls for node, t in timings.items() if node.sampled_only)
            timings = merge(timings, {}, without_modules=True)
            if step.is_probed:
                self.probed_own_ns[name] += sum(t.self_ns for n, t in timings.items() if n.label is PROFILER)
                name = "probed"
        (self.phases.get(name) or self.phases.setdefault(name, Phase())).add(step, timings)

    def add_compilation(self, compilation: Compilation) -> None:
        """Past the cap, it joins the last one of its kind."""
        kept, kind = list(self.compilations), (compilation.phase, compilation.again)
        alike = [index for index, other in enumerate(kept) if (other.phase, other.again) == kind]
        if alike and len(kept) >= _COMPILATIONS_KEPT:
            last = kept[alike[-1]]
            kept[alike[-1]] = replace(last, ns=last.ns + compilation.ns, steps=last.steps + 1)
        else:
            kept.append(compilation)
        self.compilations = tuple(kept)

    def mean_step_ns(self, phase: str) -> float | None:
        found = self.phases.get(phase)
        return sum(sums.self_ns for sums in found.stats.rows.values()) / found.stats.steps if found else None
