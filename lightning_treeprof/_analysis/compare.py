"""Two runs, row by row, and whether the second is slower than a limit allows."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from .._record.model import Key, Record, Tree
from .costs import CPU, CUDA, Cost, Costs, costs_of, standard_error
from .metrics import Metrics
from .repeats import Repeat, repeats_of
from .rows import ms
from .sums import RECOMPUTATION, groups_of

_LEAST_STEPS = 5
_LEAST_ROWS = 5
_LEAST_SHARE = 0.002
_SIGMAS = 3.0
_CHECK_SIGMAS = 1.0
_MOST_DRIFT = 1.5
# A row is shown apart from its repeats if it changed this many times as much as most, and has this share.
_APART_RATIO, _APART_SHARE = 4.0, 0.2


class Incomparable(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"cannot compare the runs: {reason}")


class Change(NamedTuple):
    name: str
    before_ms: float | None
    after_ms: float | None
    noise_ms: float

    @property
    def ms(self) -> float:
        return (self.after_ms or 0.0) - (self.before_ms or 0.0)

    @property
    def is_noise(self) -> bool:
        return abs(self.ms) <= self.noise_ms


class Comparison:
    def __init__(self, before: Record, after: Record) -> None:
        if before.phase != after.phase:
            raise Incomparable(f"one has {before.phase} steps and the other has {after.phase} steps")
        old, new = Metrics(before), Metrics(after)
        if old.steps is None or new.steps is None or not old.steps.total_ns:
            raise Incomparable(f"{'BEFORE' if new.steps else 'AFTER'} has no ordinary {before.phase} steps")
        self.before, self.after = old.steps, new.steps
        self.clock = CUDA if old.is_gpu_bound and new.is_gpu_bound else CPU
        self._ordinary = costs_of(old.steps, None, CPU), costs_of(new.steps, None, CPU)
        has_modules = old.sampled and new.sampled
        then, now = (old.costs(self.clock), new.costs(self.clock)) if has_modules else self._ordinary
        changes = {key: _change(cost.name, [key], then, now) for key, cost in (then | now).items()}
        self.rows = list(changes.values())
        trees = filter(None, (old.sampled, new.sampled))
        summed = _summed(changes, then, now, repeats_of(*trees), _wobble(old.steps) + _wobble(new.steps))
        notable = (change for change in summed if abs(change.ms) >= _LEAST_SHARE * self.before.step_ms)
        self.notable_rows = sorted(notable, key=lambda change: -abs(change.ms))
        errors = (standard_error(ms(tree.rows[0].std_ns), tree.steps) for tree in (old.steps, new.steps))
        self.step = Change("step", old.steps.step_ms, new.steps.step_ms, _SIGMAS * math.hypot(*errors))

    def drift(self) -> float:
        """How much slower the machine was, going by the typical row. Most rows are Lightning's own."""
        then, now = self._ordinary
        ratios = [now[key].ms / cost.ms for key, cost in then.items() if key in now]
        if self.clock == CUDA or len(ratios) < _LEAST_ROWS:
            return 1.0
        return min(_MOST_DRIFT, statistics.median(ratios))

    def regression(self) -> float:
        """The share by which the step is slower, beyond its noise and the machine's drift.

        A row may or may not follow the machine's speed (a wait does not), so only what lies outside both
        counts. Gains offset losses, so that moving work between rows is no regression.
        """
        then, now = self._ordinary
        low, high = sorted((1.0, self.drift()))
        excess_ms = -_CHECK_SIGMAS * math.hypot(*(cost.error_ms for cost in (*then.values(), *now.values())))
        for key in then | now:
            before_ms, after_ms = (costs[key].ms if key in costs else 0.0 for costs in (then, now))
            excess_ms += max(0.0, after_ms - high * before_ms) - max(0.0, low * before_ms - after_ms)
        by_rows = excess_ms / self.before.step_ms / high
        if self.clock == CUDA:
            return by_rows  # The host runs ahead, so only the mean of its steps says anything.
        # A few very slow steps blur the means, but move neither the median nor the fastest tenth.
        old, new = self.before.percentiles, self.after.percentiles
        growth = [new[p] / old[p] / high - 1 for p in ("p10", "p50") if old.get(p) and p in new]
        return max(by_rows, min(growth, default=by_rows))

    def worst_row(self) -> Change | None:
        """A sum over repeated blocks, if no row alone has much of the change."""
        worst = _worst(self.rows)
        return (
            worst if worst and worst.ms >= _APART_SHARE * self.step.ms else _worst(self.notable_rows) or worst
        )


def _worst(changes: list[Change]) -> Change | None:
    slower = [change for change in changes if change.ms > 0]
    return max(slower, key=lambda change: change.ms - min(change.noise_ms, change.ms / 2), default=None)


def _change(name: str, keys: list[Key], then: Costs, now: Costs) -> Change:
    old, new = ([costs[key] for key in keys if key in costs] for costs in (then, now))
    noise_ms = _SIGMAS * math.hypot(*(c.error_ms for c in old + new)) + max(c.bias_ms for c in old + new)
    return Change(name, _total(old), _total(new), noise_ms)


def _total(costs: list[Cost]) -> float | None:
    return sum(cost.ms for cost in costs) if costs else None


def _wobble(steps: Tree) -> float:
    """The share by which a step is often slower or faster in all its rows at once."""
    low, middle = (steps.percentiles.get(name) for name in ("p10", "p50"))
    return 1 - low / middle if low and middle else 0.0


def _summed(
    changes: dict[Key, Change], then: Costs, now: Costs, repeats: dict[str, Repeat], wobble: float
) -> Iterator[Change]:
    """Repeated rows as one, but for any that changed far more than the others."""
    for name, group in groups_of((then | now).values(), repeats).items():
        sizes = {key: abs(changes[key].ms) for key in group.keys}
        least_ms = max(
            _APART_RATIO * statistics.median_low(sizes.values()), _APART_SHARE * sum(sizes.values())
        )
        apart = [key for key in sizes if sizes[key] > least_ms and not changes[key].is_noise]
        if name == RECOMPUTATION or group.layers == 1:
            apart = [] if name == RECOMPUTATION else group.keys
        yield from (changes[key] for key in apart)
        if rest := [key for key in group.keys if key not in apart]:
            change = _change(f"the rest of {group.name}" if apart else group.title, rest, then, now)
            shared_ms = wobble * min(change.before_ms or 0, change.after_ms or 0)
            yield change._replace(noise_ms=change.noise_ms + shared_ms)


def refuse_unlike(before: Record, after: Record) -> None:
    """A check needs more than a diff does: the same job on the same kind of machine, and enough steps."""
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
        if (count := steps.steps if steps else 0) < _LEAST_STEPS or record.phase == "warmup":
            raise Incomparable(
                f"{name} has {count} {record.phase} steps; a check needs {_LEAST_STEPS} after warm-up"
            )
