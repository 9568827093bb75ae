"""The rows that cost most by self time, each with its evidence."""

import math
import re
import statistics
from collections.abc import Iterator
from typing import Any

from .._record.model import Earlier, Record
from .costs import CPU, CUDA, UNSAMPLED, Cost, costs_of, ranked, standard_error
from .metrics import gpu_ms, is_gpu_bound
from .rows import module_tree

_ALWAYS, _AT_MOST, _CONSIDERED = 5, 8, 30
_LEAST_SHARE = 0.01
# What a difference must be before it is more than noise: a share of the step, a ratio, standard errors.
_NOTABLE_SHARE = 0.05
_NOTABLE_MS = 0.5
_SIBLING_RATIO = 4.0
_CHANGE_RATIO = 1.5
_SIGMAS = 4.0

_DIGITS = re.compile(r"\d+")


def findings_of(record: Record) -> list[dict[str, Any]]:
    clock = CUDA if is_gpu_bound(record) else CPU
    found = costs_of(record, clock)
    steps = record.find(record.phase, "steps") or module_tree(record)
    step_ms = gpu_ms(module_tree(record)) if clock == CUDA else steps and steps.step_ms
    if not found or not step_ms:
        return []
    earlier = {entry.name: entry for entry in record.earlier if entry.clock == clock}
    drift = _drift(found, earlier)
    notable_ms = max(_NOTABLE_MS, _NOTABLE_SHARE * step_ms)
    findings: list[dict[str, Any]] = []
    for cost in ranked(found)[:_CONSIDERED]:
        if cost.ms < _LEAST_SHARE * step_ms or _is_hidden_by_gpu(cost):
            continue
        if cost.name.endswith(UNSAMPLED) and cost.ms < notable_ms:
            continue
        siblings_ms = _siblings_ms(cost, found) if cost.ms >= notable_ms or len(findings) < _ALWAYS else None
        then = earlier.get(cost.name)
        stands_out = siblings_ms is not None and _exceeds(cost, siblings_ms, 0, _SIBLING_RATIO, notable_ms)
        changed = then is not None and _has_grown(cost, then, drift, notable_ms)
        if len(findings) >= _ALWAYS and not (stands_out or changed or cost.ms >= _NOTABLE_SHARE * step_ms):
            continue
        row = cost.row
        finding: dict[str, Any] = {
            "name": cost.name,
            "phase": cost.tree.phase,
            "tree": cost.tree.tree,
            "path": cost.tree.paths[cost.index],
            "kind": row.kind,
            "module": row.module,
            "class_name": row.class_name,
            "source": row.source,
            "direction": row.direction,
            "clock": clock,
            "ms": cost.ms,
            "pct": 100 * cost.ms / step_ms,
            "sibling_ratio": cost.ms / siblings_ms if siblings_ms else None,
            "previous_ms": then.ms if then else None,
            "stands_out": stands_out,
            "changed": changed,
        }
        finding["evidence"] = list(_evidence(record, cost, finding))
        findings.append(finding)
    while len(findings) > _AT_MOST:
        plain = [f for f in findings[_ALWAYS:] if not f["stands_out"] and not f["changed"]]
        findings.remove((plain or findings)[-1])
    return findings


def _is_hidden_by_gpu(cost: Cost) -> bool:
    """A loader that the GPU has enough queued work to cover costs nothing."""
    return cost.is_loader and cost.idle_ms is not None and cost.idle_ms < 0.2 * cost.ms


def _siblings_ms(cost: Cost, found: dict[str, Cost]) -> float | None:
    """The median of this class's modules in the same place of other blocks, or else in the same parent."""
    row = cost.row
    if not row.module:
        return None
    kin = [
        (other.row.module or "", other.ms)
        for other in found.values()
        if other.row.class_name == row.class_name and other is not cost
        if (other.row.direction, other.row.kind) == (row.direction, row.kind)
    ]
    pattern, parent = _DIGITS.sub("*", row.module), row.module.rpartition(".")[0]
    times = [ms for name, ms in kin if _DIGITS.sub("*", name) == pattern]
    # Layers of torch's under different names, such as `qkv` and `proj`, are not meant to be alike.
    if not times and "torch/nn/" not in (row.source or "").replace("\\", "/"):
        times = [ms for name, ms in kin if name.rpartition(".")[0] == parent]
    return statistics.median_low(times) if times else None


def _exceeds(cost: Cost, base_ms: float, base_error_ms: float, ratio: float, notable_ms: float) -> bool:
    sure_ms = cost.ms - cost.surplus_ms
    # A row whose fastest call is slow is slow, however its slowest ones vary.
    row = cost.row
    fastest_ms = (row.min_ns or 0) / 1e6 * row.calls / cost.tree.steps
    steady = (
        cost.steps > 1 and fastest_ms - (cost.tree.ms(cost.tree.cpu_ns[cost.index]) - cost.ms) > 0.5 * cost.ms
    )
    noise_ms = _SIGMAS * math.hypot(0 if steady else cost.error_ms, base_error_ms)
    return sure_ms >= ratio * base_ms and sure_ms - base_ms >= max(notable_ms, noise_ms)


def _has_grown(cost: Cost, then: Earlier, drift: float, notable_ms: float) -> bool:
    if then.epoch == cost.tree.epoch or cost.row.kind == "gc" or cost.name.endswith(UNSAMPLED):
        return False
    return _exceeds(cost, then.ms * drift, standard_error(then.std_ms, then.steps), _CHANGE_RATIO, notable_ms)


def _drift(found: dict[str, Cost], earlier: dict[str, Earlier]) -> float:
    """How much slower the typical row became: a busy machine is not a change in any one row."""
    ratios = [found[name].ms / then.ms for name, then in earlier.items() if name in found and then.ms]
    return max(1.0, statistics.median_low(ratios)) if len(ratios) >= 5 else 1.0


def _evidence(record: Record, cost: Cost, finding: dict[str, Any]) -> Iterator[str]:
    row = cost.row
    if finding["changed"]:
        was = finding["previous_ms"]
        yield f"new this epoch; was {was:.{2 if was < 1 else 1}f}" if was else "new this epoch"
    if finding["stands_out"]:
        yield f"{finding['sibling_ratio']:.0f}x its siblings"
    if row.kind == "data" and record.workers is not None:
        yield f"num_workers={record.workers}"
    if row.kind == "comm":
        yield "waits for other ranks"
    if row.compiled:
        yield "compiled"
    if cost.syncs >= 0.5 and row.kind != "transfer":
        yield "waits for the GPU"
    if cost.is_loader and cost.idle_ms is not None and cost.idle_ms < 0.8 * cost.ms:
        yield "partly hidden by GPU work"
    if cost.tree.epoch != record.epoch:
        yield f"in epoch {cost.tree.epoch}"
