"""One module takes far longer than those in the same place of the other blocks."""

import re
import statistics
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ...._figures import number, plural
from ...._record.model import Tree
from ...costs import CPU, CUDA, Cost
from ...functions import costliest_function
from ...metrics import Metrics
from ...replay import replay_of
from ..computing import computing_of, own_code, with_cold_caches
from ..diagnosis import Diagnosis, Place
from ..gains import gain_of, saved_ns
from ..wording import short, users

_RATIO, _LEAST_SHARE, _LEAST_MS, _LEAST_NS = 4.0, 0.05, 1.0, 50e6
# Of what its operators may need, and of its siblings' operators.
_WORK_RATIO = 3.0
_CONSIDERED = 10


class _Slow(NamedTuple):
    """One pass of a module, on one clock."""

    cost: Cost
    clock: str
    siblings: int
    usual_ms: float

    @property
    def place(self) -> Place:
        return Place.of(self.cost.tree, self.cost.index)

    @property
    def excess_ms(self) -> float:
        return self.cost.ms - self.usual_ms


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    if metrics.steps is None or metrics.sampled is None:
        return
    modules: dict[str, list[_Slow]] = {}
    for clock in (CPU, CUDA):
        for slow in _slow_on(metrics, metrics.steps, clock):
            modules.setdefault(str(slow.cost.row.module), []).append(slow)
    for module, found in modules.items():
        slow = max(found, key=lambda slow: slow.excess_ms)
        cost, row = slow.cost, slow.cost.row
        function, ms = costliest_function(metrics.sampled, slow.place.path) or (None, 0)
        function = function if slow.clock == CPU and ms >= cost.ms / 2 else None
        yield Diagnosis(
            "slow_module",
            f"{short(module, 30)} is far slower than its siblings",
            f"Its own {row.direction} takes {number(cost.ms)} ms a step{' on the GPU' * (slow.clock == CUDA)}"
            + (f", most of it in {short(function.name.rpartition('_linalg.')[2], 30)}" if function else "")
            + f", against {number(slow.usual_ms)} in {plural(slow.siblings, 'sibling')}.",
            "Look for work that only this one does.",
            slow.place,
            gain_of(metrics.record, with_cold_caches(metrics, _saved_ns(metrics, found))),
            (function and users(function.source)) or users(row.source),
            ("python_code",),
        )


def _slow_on(metrics: Metrics, steps: Tree, clock: str) -> Iterator[_Slow]:
    least_ms = max(_LEAST_MS, _LEAST_SHARE * steps.step_ms, _LEAST_NS / 1e6 / steps.steps)
    costs = (cost for cost in metrics.costs(clock).values() if cost.row.kind == "module" and cost.row.module)
    for cost in islice(costs, _CONSIDERED):
        if cost.ms < least_ms or cost.row.compiled or not (siblings := _siblings(cost)):
            continue
        tree = cost.tree
        times = (tree.rows[n].self_ns if clock == CPU else tree.self_cuda_ns[n] or 0 for n in siblings)
        usual_ms = tree.ms(statistics.median_low(times))
        sure_ms = _sure_ms(metrics, cost) if clock == CPU else cost.ms
        if sure_ms >= max(_RATIO * usual_ms, usual_ms + least_ms) and _wastes(metrics, cost, siblings, clock):
            yield _Slow(cost, clock, len(siblings), usual_ms)


def _saved_ns(metrics: Metrics, found: list[_Slow]) -> float:
    phase = metrics.record.phase
    host, gpu = ({s.place.path: s for s in found if s.clock == clock} for clock in (CPU, CUDA))
    if not gpu or (replay := replay_of(metrics.record, phase)) is None:
        return saved_ns(metrics, phase, {path: slow.excess_ms for path, slow in host.items()})

    def kept(slow: _Slow | None) -> float:
        return slow.usual_ms / slow.cost.ms if slow else 1.0

    return replay.saved_ns(
        lambda p: p._replace(
            host_ms=p.host_ms * kept(host.get(p.path)), gpu_ms=p.gpu_ms * kept(gpu.get(p.path))
        )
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


def _wastes(metrics: Metrics, cost: Cost, siblings: list[int], clock: str) -> bool:
    """A layer that is larger than its siblings is meant to be slower."""
    if (computing := computing_of(metrics)) is None:
        return bool(own_code(cost.row)) and not metrics.record.device and len(siblings) > 1
    if clock == CPU and cost.syncs and cost.ms < 2 * (metrics.gpu_ms or 0):
        return False
    work, others = computing.work[cost.index], [computing.work[n] for n in siblings]
    if len(others) > 1 and work.operators >= _WORK_RATIO * max(1, *(other.operators for other in others)):
        return True
    if clock == CUDA:
        return (
            bool(own_code(cost.row)) and len(others) > 1 and all(work.operators > o.operators for o in others)
        )
    if own_code(cost.row):
        return _sure_ms(metrics, cost) >= _WORK_RATIO * computing.ms(cost.index)
    is_measurable = not (metrics.record.device or metrics.record.is_contended) and cost.steps > 1
    return is_measurable and sum(work.is_like(other) for other in others) > len(others) / 2
