"""The rows that cost most by self time, each with its evidence."""

import math
import re
import statistics
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from .._figures import number
from .._record.model import UNSAMPLED, WHOLE_STEP, Earlier, Key, Record, file_and_line
from .costs import CUDA, Cost, Costs, standard_error
from .functions import costliest_function
from .metrics import Metrics
from .rows import row_identity

_ALWAYS, _AT_MOST, _CONSIDERED = 5, 8, 30
_LEAST_SHARE = 0.01
# What a difference must be before it is more than noise: a share of the step, a ratio, standard errors.
_NOTABLE_SHARE = 0.05
_NOTABLE_MS = 0.5
_SIBLING_RATIO = 4.0
_LIKE_WORK = 2.0
_CHANGE_RATIO = 1.5
_SIGMAS = 4.0
# A function is named if it has this much of a row's self time.
_FUNCTION_SHARE = 0.3
_EVIDENCE_WIDTH = 48


class Finding(NamedTuple):
    cost: Cost
    clock: str
    pct: float
    sibling_ratio: float | None
    previous_ms: float | None
    stands_out: bool
    changed: bool
    evidence: tuple[str, ...] = ()  # the most telling first

    @property
    def is_flagged(self) -> bool:
        return self.stands_out or self.changed

    def to_dict(self) -> dict[str, Any]:
        cost, tree = self.cost, self.cost.tree
        where = {"name": cost.name, **row_identity(tree, cost.index), "clock": self.clock, "ms": cost.ms}
        return where | dict(zip(self._fields[2:], self[2:], strict=True)) | {"evidence": list(self.evidence)}


def paced_ms(metrics: Metrics) -> float | None:
    """A step on the clock that sets its pace."""
    steps = metrics.steps or metrics.sampled
    return metrics.gpu_ms if metrics.clock == CUDA else steps.step_ms if steps else None


def findings_of(metrics: Metrics) -> list[Finding]:
    clock, step_ms = metrics.clock, paced_ms(metrics)
    costs = metrics.costs(clock)
    if not step_ms:
        return []
    earlier = {entry.key: entry for entry in metrics.record.earlier if entry.clock == clock}
    drift = _drift(costs, earlier)
    notable_ms = max(_NOTABLE_MS, _NOTABLE_SHARE * step_ms)
    # Anomaly mode's own work lands in whichever layers come first.
    compares = not (metrics.record.debugging and metrics.record.debugging.anomaly_mode)
    findings: list[Finding] = []
    for key, cost in islice(costs.items(), _CONSIDERED):
        if cost.ms < _LEAST_SHARE * step_ms or _is_hidden_by_gpu(cost):
            continue
        if key[0] == UNSAMPLED and cost.ms < notable_ms:
            continue
        is_listed = cost.ms >= notable_ms or len(findings) < _ALWAYS
        siblings_ms = _siblings_ms(cost, costs) if compares and is_listed else None
        then = earlier.get(key) if cost.sure_ms or cost.tree.tree == "sampled" else None
        # Another process may take the core at the same point of every sample.
        is_sure = not metrics.record.is_contended or (cost.tree.tree == "steps" and _is_steady(cost))
        finding = Finding(
            cost,
            clock,
            pct=100 * cost.ms / step_ms,
            sibling_ratio=cost.ms / siblings_ms if siblings_ms else None,
            previous_ms=then.ms if then else None,
            stands_out=is_sure
            and siblings_ms is not None
            and _exceeds(cost, siblings_ms, 0, _SIBLING_RATIO, notable_ms),
            changed=is_sure and then is not None and _has_grown(metrics, cost, then, drift, notable_ms),
        )
        if len(findings) < _ALWAYS or finding.is_flagged or cost.ms >= _NOTABLE_SHARE * step_ms:
            findings.append(finding._replace(evidence=tuple(_evidence(metrics.record, finding))))
    while len(findings) > _AT_MOST:
        findings.remove(([f for f in findings[_ALWAYS:] if not f.is_flagged] or findings)[-1])
    return findings


def _is_hidden_by_gpu(cost: Cost) -> bool:
    """A loader that the GPU has enough queued work to cover costs nothing."""
    return cost.is_loader and cost.idle_ms is not None and cost.idle_ms < 0.2 * cost.ms


def _siblings_ms(cost: Cost, costs: Costs) -> float | None:
    """The median of this class's modules in the same place of other blocks, or else in the same parent."""
    row = cost.row
    if not row.module:
        return None
    alike = [
        (other.row.module or "", other.ms)
        for other in costs.values()
        if other.row.class_name == row.class_name and other.row.direction == row.direction
        if other.row.kind == row.kind and other is not cost and _has_like_work(cost, other)
    ]
    same_place = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", row.module)))).fullmatch
    times = [ms for name, ms in alike if same_place(name)]
    # Layers of torch's under different names, such as `qkv` and `proj`, are not meant to be alike.
    if not times and "torch/nn/" not in (row.class_source or row.source or "").replace("\\", "/"):
        times = [ms for name, ms in alike if name.rpartition(".")[0] == row.module.rpartition(".")[0]]
    return statistics.median_low(times) if times else None


def _has_like_work(cost: Cost, other: Cost) -> bool:
    """Blocks of one class may work on tensors of very different sizes, as in a U-Net."""
    columns = filter(None, map(cost.tree.columns.get, ("self_flops", "self_moved_bytes")))
    pairs = ((column[cost.index] or 0, column[other.index] or 0) for column in columns)
    # Extra work in a module's own code is what is looked for, so only a library's layers are excused.
    return not cost.row.class_source or all(mine <= _LIKE_WORK * theirs for mine, theirs in pairs if theirs)


def _is_steady(cost: Cost) -> bool:
    """A row whose fastest call is slow is slow, however its slowest ones vary."""
    row = cost.row
    fastest_ms = (row.min_ns or 0) / 1e6 * row.calls / cost.tree.steps
    children_ms = cost.tree.ms(cost.tree.cpu_ns[cost.index]) - cost.ms / cost.weight
    return cost.steps > 1 and row.calls > 1 and fastest_ms - children_ms > 0.5 * cost.ms


def _exceeds(cost: Cost, base_ms: float, base_error_ms: float, ratio: float, notable_ms: float) -> bool:
    sure_ms = cost.sure_ms
    noise_ms = _SIGMAS * math.hypot(0 if _is_steady(cost) else cost.error_ms, base_error_ms)
    return sure_ms >= ratio * base_ms and sure_ms - base_ms >= max(notable_ms, noise_ms)


def _has_grown(metrics: Metrics, cost: Cost, then: Earlier, drift: float, notable_ms: float) -> bool:
    if then.epoch == cost.tree.epoch or cost.row.kind == "gc" or cost.key[0] == UNSAMPLED:
        return False
    if cost.tree.tree == "sampled" and not _step_has_grown(metrics, (cost.ms - then.ms) / 2):
        return False
    return _exceeds(cost, then.ms * drift, standard_error(then.std_ms, then.steps), _CHANGE_RATIO, notable_ms)


def _step_has_grown(metrics: Metrics, by_ms: float) -> bool:
    """What a sample says of one row must show in the mean of all steps too."""
    then = next((entry for entry in metrics.record.earlier if entry.key == WHOLE_STEP), None)
    return then is None or metrics.steps is None or metrics.steps.step_ms - then.ms >= by_ms


def _drift(costs: Costs, earlier: dict[Key, Earlier]) -> float:
    """How much slower the typical row became: a busy machine is not a change in any one row."""
    ratios = [costs[key].ms / then.ms for key, then in earlier.items() if key in costs and then.ms]
    return max(1.0, statistics.median_low(ratios)) if len(ratios) >= 5 else 1.0


def _evidence(record: Record, finding: Finding) -> Iterator[str]:
    cost, row, was = finding.cost, finding.cost.row, finding.previous_ms
    if cost.tree.epoch != record.epoch:
        yield f"in epoch {cost.tree.epoch}"
    if finding.changed:
        yield f"up from {number(was)} ms" if was else "new this epoch"
    if finding.stands_out and finding.sibling_ratio:
        yield f"{finding.sibling_ratio:.0f}x its siblings"
    settings = {loader.workers for loader in record.loaders if loader.phase == record.phase}
    if row.kind == "data" and record.workers is not None and len(settings) <= 1:
        yield f"num_workers={record.workers}"
    if row.kind == "comm":
        yield "waits for other ranks"
    if row.compiled:
        yield "compiled"
    if row.kind == "sync" or (cost.syncs >= 0.5 and row.kind != "transfer"):
        yield "waits for the GPU"
    if cost.is_loader and cost.idle_ms is not None and cost.idle_ms < 0.8 * cost.ms:
        yield "partly hidden by GPU work"
    if finding.clock != CUDA and finding.pct >= 100 * _NOTABLE_SHARE:
        yield from _function(record, cost)


def _function(record: Record, cost: Cost) -> Iterator[str]:
    """The tree of all steps may know of a function that the samples missed."""
    trees = [record.find(record.phase, "steps"), record.module_tree]
    for tree in filter(None, trees[::-1] if cost.tree.tree == "sampled" else trees):
        row, ms = costliest_function(tree, cost.tree.paths[cost.index]) or (None, 0)
        if row and row.source and _FUNCTION_SHARE * cost.ms <= ms <= 1.5 * cost.ms:
            named = f"{min(1, ms / cost.ms):.0%} in {row.name}"
            located = f"{named} ({file_and_line(row.source)})"
            yield located if len(located) <= _EVIDENCE_WIDTH else named
            return
