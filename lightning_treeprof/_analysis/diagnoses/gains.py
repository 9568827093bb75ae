"""What removing some work saves of an epoch, once overlap is allowed for."""

from collections.abc import Mapping

from ..._record.model import Path, Record
from ..metrics import Metrics
from ..replay import Piece, Replay, replay_of
from .diagnosis import Gain

# Where a rule knows no better: the range around a gain, as a share of it.
_MARGIN = 0.15
# A wider range, in points, says too little.
_WIDEST_PCT = 25.0
# How far two runs of one job may differ.
_NOISE_PCT = 3.0
# Taking this share of a row away takes its synchronizations too.
_WHOLE_ROW = 0.8
_LEAST_STEPS, _LEAST_NS = 4, 100e6


def gain_of(record: Record, ns: float, low_ns: float | None = None, high_ns: float | None = None) -> Gain:
    """Of wall time that the epoch would be shorter by."""
    low_ns = (1 - _MARGIN) * ns if low_ns is None else low_ns
    high_ns = (1 + _MARGIN) * ns if high_ns is None else high_ns
    return Gain(*(min(100.0, max(0.0, 100 * part / (record.wall_ns or 1))) for part in (ns, low_ns, high_ns)))


def gain_within(record: Record, ns: float, low_ns: float, high_ns: float) -> Gain:
    """For a fix that swaps kernels for others, whose speed can only be guessed."""
    pct, low, high = gain_of(record, ns, min(ns, low_ns), max(ns, high_ns))
    low, high = max(0.0, low - _NOISE_PCT), min(100.0, high + _NOISE_PCT)
    scale = min(1.0, _WIDEST_PCT / (high - low + 1e-6))
    return Gain(pct, pct - scale * (pct - low), pct + scale * (high - pct))


def steady_replay(metrics: Metrics) -> Replay | None:
    """Of the main phase, if it has GPU times, and is long enough to judge and to care about."""
    steps = metrics.steps
    if steps is None or steps.steps < _LEAST_STEPS or steps.total_ns < _LEAST_NS:
        return None
    return replay_of(metrics.record, steps.phase)


def saved_ns(metrics: Metrics, phase: str, host_ms: Mapping[Path, float]) -> float:
    """The wall time that the epoch saves if the host spends this much less, each step, in these rows."""
    if (steps := metrics.record.find(phase, "steps")) is None:
        return 0.0
    replay = replay_of(metrics.record, phase)
    if replay and replay.has_syncs:
        return _replayed_ns(replay, host_ms)
    # A host that never waits for the GPU sets the pace only until it is the faster of the two.
    spare_ms = steps.step_ms - (replay.gpu_ms if replay else 0.0)
    return 1e6 * steps.steps * max(0.0, min(sum(host_ms.values()), spare_ms))


def backlog_ns(metrics: Metrics) -> float:
    """The GPU's work that is left as the steps end. Whatever next reads a result waits for it."""
    replay = replay_of(metrics.record, metrics.record.phase)
    if replay is None or replay.has_syncs:
        return 0.0
    return 1e6 * replay.count * max(0.0, replay.gpu_ms - replay.steps.step_ms)


def _replayed_ns(replay: Replay, host_ms: Mapping[Path, float]) -> float:
    kept: dict[int, float] = {}
    removed: set[int] = set()
    for path, ms in host_ms.items():
        pieces = _pieces_in(replay, path)
        share = max(0.0, ms) / (sum(piece.host_ms for piece in pieces) or 1)
        kept |= {id(piece): max(0.0, kept.get(id(piece), 1.0) - share) for piece in pieces}
        # An ordinary row's time includes its waits.
        if ms >= _WHOLE_ROW * sum(replay.usual_ms.get(owner, 0.0) for owner in {p.owner for p in pieces}):
            removed.update(map(id, pieces))
    # Callers count probed steps themselves.
    return (replay.steps.steps / replay.count) * replay.saved_ns(
        lambda p: p._replace(host_ms=p.host_ms * kept.get(id(p), 1.0), syncs=p.syncs * (id(p) not in removed))
    )


def _pieces_in(replay: Replay, path: Path) -> list[Piece]:
    """A function, or a module too brief to have a piece of its own, is found in the row around it."""
    for depth in range(len(path), 1, -1):
        if found := [p for p in replay.pieces if path[:depth] in (p.path[:depth], p.owner[:depth])]:
            return found
    return [piece for piece in replay.pieces if len(piece.owner) <= 1]
