"""Sums held steps' readings, and turns them into the GPU's columns of a sampled tree."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..._events.call_tree import Node
from ..._events.rows import SampledTree
from ..._events.stats import Stats, WeightedStats
from .idle import Stretch
from .reading import Reading
from .timeline import timeline_of


@dataclass(frozen=True)
class Readings:
    stats: Stats = field(default_factory=Stats)
    unmeasured: Counter[Node] = field(default_factory=Counter)
    idle_ns: Counter[Node] = field(default_factory=Counter)
    syncs: Counter[Node] = field(default_factory=Counter)
    sync_idle_ns: int = 0
    latest: Sequence[Stretch] = ()

    def plus(self, reading: Reading) -> "Readings":
        stats = self.stats.copy()
        stats.add(reading.timings)
        return Readings(
            stats,
            self.unmeasured + Counter(reading.unmeasured),
            self.idle_ns + Counter(reading.idle_ns),
            self.syncs + reading.syncs,
            self.sync_idle_ns + reading.sync_idle_ns,
            reading.stretches,
        )


def add_columns(tree: SampledTree, parts: list[tuple[Readings, int]]) -> None:
    """Each part comes with the number of steps that it stands for."""
    gpu = WeightedStats([(readings.stats, weight) for readings, weight in parts])
    whole = sum(weight for _, weight in parts)
    scales = [(readings, tree.steps * weight / whole / readings.stats.steps) for readings, weight in parts]
    table = []
    for node in tree.nodes:
        idle_ns = syncs = missed = 0
        for readings, scale in scales:
            idle_ns += round(readings.idle_ns.get(node, 0) * scale)
            syncs += readings.syncs.get(node, 0)
            missed += readings.unmeasured.get(node, 0)
        mean, (_, _, std, self_std) = gpu.of(node)
        own = round(mean * tree.steps * gpu.steps / (gpu.steps - missed)) if missed < gpu.steps else None
        if missed:
            std, self_std = std if own is None and node.children else None, None
        table.append((own, std, self_std, idle_ns, syncs))
    names = "self_cuda_ns", "cuda_std_ns", "self_cuda_std_ns", "idle_ns", "syncs"
    tree.columns.update(zip(names, map(list, zip(*table, strict=True)), strict=True))
    tree.gpu_steps = gpu.steps
    tree.sync_idle_ns = round(sum(readings.sync_idle_ns * scale for readings, scale in scales))
    # Under accumulation, the step that steps the optimizer has every row.
    tree.timeline = timeline_of(max((readings.latest for readings, _ in parts), key=len), tree.nodes)
