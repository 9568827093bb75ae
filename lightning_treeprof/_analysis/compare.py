"""Two runs, row by row, and whether the second is slower than a limit allows."""

import math
import statistics
from typing import NamedTuple

from .._record.model import Path, Record, Tree
from .costs import CPU, CUDA, Cost, costs_of, standard_error
from .metrics import Metrics
from .rows import ms

LEAST_STEPS = 5
_SIGMAS = 3.0
_GATE_SIGMAS = 1.0
_MOST_DRIFT = 1.5
_LEAST_ROWS = 5


class Incomparable(ValueError):
    pass


class Change(NamedTuple):
    name: str
    before_ms: float | None
    after_ms: float | None
    noise_ms: float

    @property
    def ms(self) -> float:
        return (self.after_ms or 0.0) - (self.before_ms or 0.0)


class Comparison(NamedTuple):
    before: Tree
    after: Tree
    clock: str
    step: Change
    rows: list[Change]  # largest change first


def compare(before: Record, after: Record) -> Comparison:
    if before.phase != after.phase:
        raise Incomparable(f"one has {before.phase} steps and the other has {after.phase} steps")
    old, new = before.find(before.phase, "steps"), after.find(after.phase, "steps")
    if old is None or new is None or not old.total_ns:
        raise Incomparable(f"{'AFTER' if new is None else 'BEFORE'} has no ordinary {before.phase} steps")
    clock = CUDA if Metrics(before).is_gpu_bound and Metrics(after).is_gpu_bound else CPU
    has_modules = before.module_tree and after.module_tree
    then = costs_of(old, before.module_tree if has_modules else None, clock)
    now = costs_of(new, after.module_tree if has_modules else None, clock)
    rows = [_change(cost.name, then.get(key), now.get(key)) for key, cost in (then | now).items()]
    noise_ms = _SIGMAS * math.hypot(*(standard_error(ms(t.rows[0].std_ns), t.steps) for t in (old, new)))
    step = Change("step", old.step_ms, new.step_ms, noise_ms)
    return Comparison(old, new, clock, step, sorted(rows, key=lambda change: -abs(change.ms)))


def _change(name: str, then: Cost | None, now: Cost | None) -> Change:
    costs = [cost for cost in (then, now) if cost]
    noise_ms = _SIGMAS * math.hypot(*(c.error_ms for c in costs)) + max(c.surplus_ms for c in costs)
    return Change(name, then.ms if then else None, now.ms if now else None, noise_ms)


def refuse_unlike(before: Record, after: Record) -> None:
    """A gate needs more than a diff does: the same job on the same kind of machine, and enough steps."""
    devices = before.device or "the CPU", after.device or "the CPU"
    if devices[0] != devices[1]:
        raise Incomparable(f"one ran on {devices[0]} and the other on {devices[1]}")
    if before.world_size != after.world_size:
        raise Incomparable(f"one ran on {before.world_size} ranks and the other on {after.world_size}")
    trees = before.module_tree, after.module_tree
    old, new = ({row.module for row in tree.rows if row.module} if tree else set() for tree in trees)
    if before.model != after.model and not old & new:
        raise Incomparable(f"they are of different models, {before.model} and {after.model}")
    for name, record in (("BEFORE", before), ("AFTER", after)):
        steps = record.find(record.phase, "steps")
        if (count := steps.steps if steps else 0) < LEAST_STEPS or record.phase == "warmup":
            raise Incomparable(
                f"{name} has {count} {record.phase} steps; a check needs {LEAST_STEPS} after warm-up"
            )


def drift(comparison: Comparison) -> float:
    """How much slower the machine was, going by the typical row of a step. Most rows are Lightning's own."""
    if comparison.clock == CUDA:
        return 1.0
    then, now = _self_times(comparison.before), _self_times(comparison.after)
    ratios = [now[path][0] / ms for path, (ms, _) in then.items() if ms and path in now and now[path][0]]
    return min(_MOST_DRIFT, statistics.median(ratios)) if len(ratios) >= _LEAST_ROWS else 1.0


def regression(comparison: Comparison) -> float:
    """The share by which the step is slower, beyond its noise and the machine's drift.

    A row may or may not follow the machine's speed (a wait does not), so only what lies outside both
    counts. Gains offset losses, so that moving work between rows is no regression.
    """
    then, now = _self_times(comparison.before), _self_times(comparison.after)
    low, high = sorted((1.0, drift(comparison)))
    excess_ms = variance = 0.0
    for path in {**then, **now}:
        (before_ms, before_error), (after_ms, after_error) = then.get(path, (0, 0)), now.get(path, (0, 0))
        excess_ms += max(0.0, after_ms - high * before_ms) - max(0.0, low * before_ms - after_ms)
        variance += before_error**2 + after_error**2
    by_rows = (excess_ms - _GATE_SIGMAS * math.sqrt(variance)) / comparison.before.step_ms / high
    if comparison.clock == CUDA:
        return by_rows  # The host runs ahead, so only the mean of its steps says anything.
    # A few very slow steps blur the means, but move neither the median nor the fastest tenth.
    old, new = comparison.before.percentiles, comparison.after.percentiles
    growth = [new[name] / old[name] / high - 1 for name in ("p10", "p50") if old.get(name) and name in new]
    return max(by_rows, min(growth, default=by_rows))


def _self_times(tree: Tree) -> dict[Path, tuple[float, float]]:
    """Each row's self time and its standard error, in ms. The profiler's own is not the job's."""
    return {
        path: (tree.ms(row.self_ns), standard_error(ms(row.self_std_ns), tree.steps))
        for path, row in zip(tree.paths, tree.rows, strict=True)
        if row.kind != "profiler"
    }


def culprit(comparison: Comparison) -> Change | None:
    slower = [change for change in comparison.rows if change.ms > 0]
    return max(slower, key=lambda change: change.ms - min(change.noise_ms, change.ms / 2), default=None)
