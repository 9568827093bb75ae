"""One module takes far longer than those in the same place of the other blocks."""

import re
import statistics
from collections.abc import Iterator
from itertools import islice

from ...._figures import number, plural
from ...costs import CPU, Cost
from ...functions import costliest_function
from ...metrics import Metrics
from ..computing import Computing, computing_of, own_code
from ..diagnosis import Diagnosis, Place
from ..gains import gain_of, saved_ns
from ..wording import short, users

_RATIO, _LEAST_SHARE, _LEAST_MS, _LEAST_NS = 4.0, 0.05, 1.0, 50e6
# Of what its operators may need, and of its siblings' operators.
_WORK_RATIO = 3.0
_CONSIDERED = 10


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    record, steps, computing = metrics.record, metrics.steps, computing_of(metrics)
    if steps is None or metrics.sampled is None:
        return
    costs = [cost for cost in metrics.costs(CPU).values() if cost.row.kind == "module" and cost.row.module]
    least_ms = max(_LEAST_MS, _LEAST_SHARE * steps.step_ms, _LEAST_NS / 1e6 / steps.steps)
    for cost in islice(costs, _CONSIDERED):
        if cost.ms < least_ms or cost.row.compiled or not (siblings := _siblings(cost)):
            continue
        usual_ms = statistics.median_low(cost.tree.ms(cost.tree.rows[n].self_ns) for n in siblings)
        if _sure_ms(metrics, cost) < max(_RATIO * usual_ms, usual_ms + least_ms):
            continue
        if not _wastes(metrics, computing, cost, siblings):
            continue
        place, row = Place.of(cost.tree, cost.index), cost.row
        function, ms = costliest_function(metrics.sampled, place.path) or (None, 0)
        function = function if ms >= cost.ms / 2 else None
        yield Diagnosis(
            "slow_module",
            f"{short(str(row.module), 30)} is far slower than its siblings",
            f"Its own {row.direction} takes {number(cost.ms)} ms a step"
            + (f", most of it in {short(function.name, 30)}" if function else "")
            + f", against {number(usual_ms)} in {plural(len(siblings), 'sibling')}.",
            "Look for work that only this one does.",
            place,
            gain_of(record, saved_ns(metrics, record.phase, {place.path: cost.ms - usual_ms})),
            (function and users(function.source)) or users(row.source),
            ("python_code",),
        )


def _siblings(cost: Cost) -> list[int]:
    """The rows of its place in other blocks; or else, for a class of the user's, of that class."""
    row = cost.row
    others = [
        (n, other)
        for n, other in enumerate(cost.tree.rows)
        if other.kind == "module" and other.direction == row.direction and other.calls
        if other.module != row.module
    ]
    same_place = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", str(row.module))))).fullmatch
    placed = [(n, other) for n, other in others if same_place(other.module or "")]
    if alike := [
        n for n, other in (placed or others * bool(own_code(row))) if other.class_name == row.class_name
    ]:
        return alike
    # It may be one block of a list that has a class of its own.
    kinds = [other.class_name for _, other in placed if own_code(other)]
    usual = statistics.mode(kinds) if kinds and own_code(row) else None
    return [n for n, other in placed if other.class_name == usual] if kinds.count(usual) > 1 else []


def _sure_ms(metrics: Metrics, cost: Cost) -> float:
    """A pause in one sample is not the module's doing, and nor is a wait for a core."""
    record, row, tree = metrics.record, cost.row, cost.tree
    if cost.steps > 1:
        fastest_ms = tree.ms((row.min_ns or 0) * row.calls - (tree.cpu_ns[cost.index] - row.self_ns))
        steady_ms = max(fastest_ms, tree.ms(row.self_ns) - 2 * (row.self_std_ns or 0) / 1e6)
        return min(cost.ms, steady_ms)
    witnesses = (then for then in record.earlier if then.key == cost.key and then.clock == CPU)
    seen_ms = max((min(cost.ms, then.ms) for then in witnesses if then.epoch != tree.epoch), default=0.0)
    return max(seen_ms, cost.sure_ms - record.contention * tree.step_ms)


def _wastes(metrics: Metrics, computing: Computing | None, cost: Cost, siblings: list[int]) -> bool:
    """A layer that is larger than its siblings is meant to be slower."""
    if computing is None:
        return bool(own_code(cost.row)) and not metrics.record.device and len(siblings) > 1
    if cost.syncs and cost.ms < 2 * (metrics.gpu_ms or 0):
        return False
    work, others = computing.work[cost.index], [computing.work[n] for n in siblings]
    if len(others) > 1 and work.operators >= _WORK_RATIO * max(1, *(other.operators for other in others)):
        return True
    if own_code(cost.row):
        return _sure_ms(metrics, cost) >= _WORK_RATIO * computing.ms(cost.index)
    is_measurable = not (metrics.record.device or metrics.record.is_contended) and cost.steps > 1
    return is_measurable and sum(work.is_like(other) for other in others) > len(others) / 2
