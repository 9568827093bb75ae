"""Weighs a few sampled steps against the times that every step has."""

from collections.abc import Sequence

from .._record.model import Record, Tree

# Sampled steps may be this much slower in all their rows alike, since they run code that others do not.
_EVENLY_SLOWER = 1.25
# With fewer samples than this, their own spread says nothing of their noise.
_ENOUGH_SAMPLES = 3
# With fewer steps than this, much of their GPU work may still be queued when the epoch ends.
_ENOUGH_STEPS = 20
_SIGMAS = 2.0
_UNLIKE_RATIO, _UNLIKE_MS = 2.0, 0.5


def is_unlike(sampled_ms: float, usual_ms: float) -> bool:
    """Whether samples are too slow to say anything of the usual step."""
    return sampled_ms > max(_UNLIKE_RATIO * usual_ms, usual_ms + _UNLIKE_MS)


def most_gpu_ms(record: Record, sampled_ms: float) -> float | None:
    """The GPU time that a step has room for, if the samples have clearly more.

    A host that runs ahead leaves its backlog to the held steps, so their time counts too.
    """
    steps, probed = record.find(record.phase, "steps"), record.find("probed", "steps")
    if steps is None or steps.steps < _ENOUGH_STEPS:
        return None
    room_ms = steps.ms(steps.total_ns + (probed.total_ns if probed else 0))
    return room_ms if 0 < _EVENLY_SLOWER * room_ms < sampled_ms else None


def busy_ms(tree: Tree) -> float:
    """A step without the profiler's own work."""
    return tree.ms(sum(row.self_ns for row in tree.rows if row.kind != "profiler"))


def fitted(pieces_ms: Sequence[float], whole_ms: float, slowdown: float) -> list[float]:
    """The sampled pieces of a row, cut down until they add up to no more than its time on every step.

    `slowdown` is how much slower the rest of the sampled steps were. What that does not explain was a pause,
    or work that most steps do not have, and comes off the largest pieces.
    """
    if (total := sum(pieces_ms)) <= whole_ms:
        return list(pieces_ms)
    scale = max(whole_ms / total, 1 / max(_EVENLY_SLOWER, slowdown))
    pieces = [scale * ms for ms in pieces_ms]
    room = whole_ms
    for taken, ms in enumerate(sorted(pieces)):
        if ms > (cap := room / (len(pieces) - taken)):
            return [min(piece, cap) for piece in pieces]
        room -= ms
    return pieces


def steady_ms(steps: Tree, index: int, samples: int) -> float:
    """The self time that a row has on nearly every step. What a lone sample has beyond it may be luck."""
    row = steps.rows[index]
    mean_ms = steps.ms(row.self_ns)
    if samples >= _ENOUGH_SAMPLES:
        return mean_ms
    fastest_ms = steps.ms((row.min_ns or 0) * row.calls - (steps.cpu_ns[index] - row.self_ns))
    return min(mean_ms, max(0.0, fastest_ms, mean_ms - _SIGMAS * (row.self_std_ns or 0) / 1e6))
