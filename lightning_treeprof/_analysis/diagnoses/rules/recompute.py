"""Activation checkpointing runs layers a second time, to save memory that may not be needed."""

from collections.abc import Iterator

from ...._figures import number, plural, quantity
from ...._record.model import Record, Row, Tree
from ...costs import CPU
from ...metrics import Metrics
from ...replay import recomputed_rows, replay_of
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
    if replay := replay_of(record, record.phase):
        pieces = [piece for piece in replay.pieces if piece.is_recomputed]
        ms = max(sum(piece.gpu_ms for piece in pieces), sum(piece.host_ms for piece in pieces))
        ns = replay.saved_ns(lambda p: p._replace(host_ms=0.0, gpu_ms=0.0, syncs=0) if p.is_recomputed else p)
    else:
        ms = _host_ms(metrics, sampled, again)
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
