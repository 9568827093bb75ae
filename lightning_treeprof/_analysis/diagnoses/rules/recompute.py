"""Activation checkpointing runs layers a second time, to save memory that may not be needed."""

from collections import defaultdict
from collections.abc import Iterator

from ...._figures import number, plural, quantity
from ...._record.model import Record, Row, Tree
from ...costs import CPU
from ...metrics import Metrics
from ...replay import Piece, Replay, recomputed_rows, replay_of
from ..diagnosis import Diagnosis, Place
from ..gains import gain_of
from ..wording import users

# Of the device's memory. The context and the allocator's fragments take the rest.
_USABLE = 0.85
_LEAST_NS = 50e6


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    record, steps, sampled = metrics.record, metrics.steps, metrics.sampled
    if not (steps and sampled) or not any(again := recomputed_rows(sampled)):
        return
    host_ms, gpu_ms = _unseen_ms(metrics, sampled, again)
    if replay := replay_of(record, record.phase):
        pieces = [piece for piece in replay.pieces if piece.is_recomputed]
        ms = max(gpu_ms + sum(p.gpu_ms for p in pieces), host_ms + sum(p.host_ms for p in pieces))
        ns = _replayed_ns(replay, host_ms, gpu_ms)
    else:
        ms = host_ms + _host_ms(metrics, sampled, again)
        ns = 1e6 * ms * steps.steps
    if ns < _LEAST_NS:
        return
    top = again.index(True)
    layers = _outermost_calls(sampled, again)
    sources = [row.source for row in layers if users(row.source)]
    yield Diagnosis(
        "recompute",
        "Activation checkpointing repeats forward work",
        f"Recomputing {plural(len(layers), 'module') + ' ' if layers else ''}takes {number(ms)} ms a step.",
        _fix(record),
        Place.of(sampled, top),
        gain_of(record, ns),
        sources[0] if sources else None,
    )


def _unseen_ms(metrics: Metrics, tree: Tree, again: list[bool]) -> tuple[float, float]:
    """Host and GPU time that is recomputed, but booked to backward.

    When a module's method is checkpointed, only the modules that it calls are seen to run again. What it does
    between them takes as long as it did in forward.
    """
    repeated = {row.module: row.calls for row, is_again in zip(tree.rows, again, strict=True) if is_again}
    children: dict[int, list[Row]] = defaultdict(list)
    for row in tree.rows:
        if row.kind == "module" and row.direction == "forward":
            children[row.parent].append(row)
    found = [
        index
        for index, rows in children.items()
        if index >= 0 and tree.rows[index].module and repeated.get(tree.rows[index].module) == 0
        if all(repeated.get(row.module) for row in rows if row.calls) and any(row.calls for row in rows)
    ]
    costs = metrics.costs(CPU)
    host_ms = sum(costs[tree.keys[index]].ms for index in found if tree.keys[index] in costs)
    return host_ms, tree.ms(sum(max(0, tree.self_cuda_ns[index] or 0) for index in found))


def _replayed_ns(replay: Replay, unseen_host_ms: float, unseen_gpu_ms: float) -> float:
    rest = [piece for piece in replay.pieces if piece.row.direction == "backward" and not piece.is_recomputed]
    host = max(0.5, 1 - unseen_host_ms / (sum(piece.host_ms for piece in rest) or 1))
    gpu = max(0.5, 1 - unseen_gpu_ms / (sum(piece.gpu_ms for piece in rest) or 1))

    def without(piece: Piece) -> Piece:
        if piece.is_recomputed:
            return piece._replace(host_ms=0.0, gpu_ms=0.0, syncs=0)
        if piece.row.direction == "backward":
            return piece._replace(host_ms=host * piece.host_ms, gpu_ms=gpu * piece.gpu_ms)
        return piece

    return replay.saved_ns(without)


def _outermost_calls(tree: Tree, again: list[bool]) -> list[Row]:
    """The modules that are checkpointed. The containers around them have rows, but no calls."""
    inside: list[bool] = []
    found = []
    for row, is_again in zip(tree.rows, again, strict=True):
        is_call, above = bool(is_again and row.module and row.calls), row.parent >= 0 and inside[row.parent]
        inside.append(is_call or above)
        found += [row] * (is_call and not above)
    return found


def _host_ms(metrics: Metrics, sampled: Tree, again: list[bool]) -> float:
    costs = metrics.costs(CPU).values()
    names = {path for path, is_again in zip(sampled.paths, again, strict=True) if is_again}
    return sum(cost.ms for cost in costs if cost.tree.paths[cost.index] in names)


def _fix(record: Record) -> str:
    if not (record.memory and (needed := record.memory.recomputed)) or needed < 0:
        return "If memory allows, turn it off or checkpoint fewer layers."
    peak = max(record.memory.total, record.peak_bytes or 0)
    spare = _USABLE * record.device_bytes - peak if record.device_bytes else record.memory.host_free
    if spare is None:
        return f"Turn it off if there is room for {quantity(needed)} more."
    free = quantity(max(0.0, spare))
    if spare >= needed:
        return f"Turn it off: that needs about {quantity(needed)} more, and {free} is free."
    if spare >= needed / 10:
        return f"Memory allows {spare / needed:.0%} less of it ({free} free): checkpoint fewer layers."
    return f"Memory allows no less (it saves {quantity(needed)}): try smaller batches with accumulation."
