"""One epoch's steps, sorted into phases, and the trees that they give."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..._record.format1 import Gpu, Row, Tree
from ..._record.model import STEP_PHASES, Compilation, SlowStep
from ..gpu.reading import Reading
from ..nodes import Node
from ..timeline import Cells
from .patterns import Pattern, TapedStep
from .tally import Blend, Histogram, Tally, walk, without_modules

_SLOW_STEPS_KEPT = 3
_SLOW_FACTOR = 3
_SLOW_EXCESS_NS = 10_000_000
_COMPILATIONS_KEPT = 20


@dataclass
class _Steps:
    """Every step of one phase."""

    tally: Tally = field(default_factory=Tally)
    durations: Histogram = field(default_factory=Histogram)
    samples: int | None = 0
    slowest: list[tuple[int, int, dict[Node, int]]] = field(default_factory=list)

    def note(self, ns: int, samples: int | None) -> bool:
        """Returns whether the step is among the slowest."""
        self.durations.add(ns)
        self.samples = None if samples is None or self.samples is None else self.samples + samples
        return len(self.slowest) < _SLOW_STEPS_KEPT or ns > self.slowest[-1][0]

    def keep_slow(self, ns: int, index: int, self_times: dict[Node, int]) -> None:
        self.slowest.append((ns, index, self_times))
        self.slowest.sort(key=lambda step: -step[0])
        del self.slowest[_SLOW_STEPS_KEPT:]


@dataclass
class _Stratum:
    """The sampled steps of one phase that did step an optimizer, or those that did not."""

    occurred: int = 0
    host: Tally = field(default_factory=Tally)
    held: Tally = field(default_factory=Tally)  # host times of the steps that held the GPU
    gpu: Tally = field(default_factory=Tally)
    unmeasured: Counter[Node] = field(default_factory=Counter)
    idle_ns: Counter[Node] = field(default_factory=Counter)
    syncs: Counter[Node] = field(default_factory=Counter)
    sync_idle_ns: int = 0


class Ledger:
    def __init__(self, root: Node, epoch: int) -> None:
        self.root = root
        self.epoch = epoch
        self.compilations: list[Compilation] = []
        self._steps: defaultdict[str, _Steps] = defaultdict(_Steps)
        self._strata: defaultdict[tuple[str, bool], _Stratum] = defaultdict(_Stratum)
        self._between: Cells = {}

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    def mean_step_ns(self, phase: str) -> float | None:
        steps = self._steps.get(phase)
        return steps.tally.sums[self.root].total_ns / steps.tally.steps if steps else None

    def add_between(self, cells: Cells) -> None:
        without_modules(cells, self._between)

    def add_step(self, phase: str, index: int, cells: Cells, ns: int, samples: int | None) -> None:
        steps = self._steps[phase]
        steps.tally.add(cells)
        if steps.note(ns, samples):
            steps.keep_slow(ns, index, {node: cell.self_ns for node, cell in cells.items()})

    def add_alike(self, phase: str, pattern: Pattern, taped: Sequence[TapedStep]) -> None:
        steps = self._steps[phase]
        pattern.add([times for _, times, _, _ in taped], steps.tally)
        for index, times, stepped, samples in taped:
            self._strata[phase, stepped].occurred += 1
            if steps.note(ns := times[-1] - times[0], samples):
                steps.keep_slow(ns, index, pattern.self_times(times))

    def count(self, phase: str, stepped: bool) -> None:
        self._strata[phase, stepped].occurred += 1

    def add_sample(self, phase: str, stepped: bool, cells: Cells, *, held: bool) -> None:
        stratum = self._strata[phase, stepped]
        (stratum.held if held else stratum.host).add(cells)

    def add_reading(self, phase: str, stepped: bool, reading: Reading) -> None:
        stratum = self._strata[phase, stepped]
        stratum.gpu.add(reading.cells)
        stratum.unmeasured.update(reading.unmeasured)
        stratum.idle_ns.update(reading.idle_ns)
        stratum.syncs.update(reading.syncs)
        stratum.sync_idle_ns += reading.sync_idle_ns

    def add_compilation(self, compilation: Compilation) -> None:
        if len(self.compilations) < _COMPILATIONS_KEPT:
            self.compilations.append(compilation)

    def copy(self) -> "Ledger":
        """A twin that can take a step without changing this ledger. Nodes are shared."""
        nodes = [self.root]
        for node in nodes:
            nodes += node.children.values()
        return copy.deepcopy(self, {id(node): node for node in nodes})

    def trees(self, left_bytes: dict[str, dict[Node, int]]) -> list[Tree]:
        trees = [self._steps_tree(phase, steps) for phase, steps in self._steps.items()]
        for phase in dict.fromkeys(phase for phase, _ in self._strata):
            strata = [s for (p, _), s in self._strata.items() if p == phase and s.host.steps + s.held.steps]
            if strata:
                trees.append(self._sampled_tree(phase, strata, left_bytes.get(phase, {})))
        if self._between:
            trees.append(one_step_tree("between", "steps", self.root, self._between, self.epoch))
        return trees

    def _steps_tree(self, phase: str, steps: _Steps) -> Tree:
        whole = steps.tally.sums[self.root]
        return Tree(
            phase,
            "steps",
            steps.tally.steps,
            _exact_rows(self.root, steps.tally),
            self.epoch,
            host_steps=steps.tally.steps,
            samples=steps.samples,
            percentiles={} if phase == "probed" else steps.durations.percentiles(whole.min_ns, whole.max_ns),
        )

    def _sampled_tree(self, phase: str, strata: list[_Stratum], left_bytes: dict[Node, int]) -> Tree:
        # Holding the GPU disturbs host times, so held steps give them only for want of any other.
        host = Blend([(s.host if s.host.steps else s.held, s.occurred) for s in strata])
        timed = [s for s in strata if s.gpu.steps]
        gpu = Blend([(s.gpu, s.occurred) for s in timed]) if timed else None
        tallies = [tally for s in strata for tally in (s.host, s.held)]
        steps = sum(tally.steps for tally in tallies)
        calls: dict[Node, int] = {}
        for tally in tallies:
            for node, entry in tally.sums.items():
                calls[node] = calls.get(node, 0) + entry.calls
        occurred = sum(s.occurred for s in timed)
        scales = [(s, steps * s.occurred / occurred / s.gpu.steps) for s in timed]
        rows = []
        for node, parent in walk(self.root, calls):
            own, variation = host.of(node)
            on_gpu = _gpu_row(node, gpu, scales, steps) if gpu else None
            rows.append(
                node.row(parent, calls[node], round(own * steps), variation, left_bytes.get(node), on_gpu)
            )
        return Tree(
            phase,
            "sampled",
            steps,
            tuple(rows),
            self.epoch,
            host_steps=sum(s.host.steps for s in strata),
            gpu_steps=gpu.steps if gpu else 0,
            sync_idle_ns=round(sum(s.sync_idle_ns * scale for s, scale in scales)),
        )

    def slow_steps(self) -> list[SlowStep]:
        """The steps far slower than their phase's median, each with the row that grew most."""
        found = []
        for phase, steps in self._steps.items():
            if phase not in STEP_PHASES or steps.tally.steps < 5:
                continue
            sums, count = steps.tally.sums, steps.tally.steps
            median = steps.durations.percentiles(0, sums[self.root].max_ns)["p50"]
            for ns, index, self_times in steps.slowest:
                excess = {n: own - (sums[n].self_ns - own) // (count - 1) for n, own in self_times.items()}
                node = max(excess, key=excess.__getitem__)
                is_slow = ns > _SLOW_FACTOR * median and ns - median > _SLOW_EXCESS_NS
                if is_slow and node.label.kind != "profiler":
                    found.append(SlowStep(phase, index, ns, node.name, excess[node]))
        return found


def _gpu_row(node: Node, gpu: Blend, scales: list[tuple[_Stratum, float]], steps: int) -> Gpu:
    own, (_, _, std, self_std) = gpu.of(node)
    idle_ns = syncs = missed = 0
    for stratum, scale in scales:
        idle_ns += round(stratum.idle_ns.get(node, 0) * scale)
        syncs += stratum.syncs.get(node, 0)
        missed += stratum.unmeasured.get(node, 0)
    if not missed:
        return Gpu(round(own * steps), std, self_std, idle_ns, syncs)
    if missed == gpu.steps:
        return Gpu(None, std if node.children else None, None, idle_ns, syncs)
    return Gpu(round(own * steps * gpu.steps / (gpu.steps - missed)), None, None, idle_ns, syncs)


def _exact_rows(root: Node, tally: Tally) -> tuple[Row, ...]:
    blend, sums = Blend([(tally, 1)]), tally.sums
    return tuple(
        node.row(parent, sums[node].calls, sums[node].self_ns, blend.of(node)[1])
        for node, parent in walk(root, sums)
    )


def one_step_tree(phase: str, tree: str, root: Node, cells: Cells, epoch: int) -> Tree:
    """A tree of cells that are not a step of their own; its root is named after the phase."""
    tally = Tally()
    tally.add(cells)
    first, *rest = _exact_rows(root, tally)
    return Tree(phase, tree, 1, (replace(first, name=phase), *rest), epoch, host_steps=1)
