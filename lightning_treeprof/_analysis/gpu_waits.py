"""What an idle GPU was waiting for."""

from collections import Counter, defaultdict
from typing import NamedTuple

from .costs import CPU, row_name
from .metrics import Metrics
from .replay import Piece, Replay, delays, length_ms, replay_of

LOADER, LAUNCHES, HOST = "loader", "launches", "host"
_LAUNCHING = ("module", "recompute", "backward", "optimizer", "transfer")
_LEAST_SHARE = 0.03
_ALWAYS_BUSY = 0.95
# A launch takes microseconds; a call that keeps the host for longer than this is doing something else.
_LONGEST_LAUNCHING_MS = 2.0


class Wait(NamedTuple):
    cause: str
    ms: float
    row: str  # where most of it is


class GpuWaits(NamedTuple):
    waits: list[Wait]
    # The rows that synchronize, if that matters, and the idle time that would go if they did not.
    sync_rows: list[str]
    sync_ms: float


def gpu_waits(metrics: Metrics) -> GpuWaits | None:
    """From a replay of the mean step, so no row is blamed for more than its own host time."""
    replay = replay_of(metrics.record, metrics.record.phase)
    if replay is None or metrics.gpu_busy is None or metrics.gpu_ms is None:
        return None
    sampled, step_ms = replay.sampled, replay.steps.step_ms
    idle_ms, least_ms = max(0.0, step_ms - metrics.gpu_ms), _LEAST_SHARE * step_ms
    replayed = [delay.idle_ms for delay in delays(replay.pieces)]
    scale = min(1.0, idle_ms / (sum(replayed) or 1))
    causes: dict[str, list[tuple[Piece, float]]] = defaultdict(list)
    for piece, ms in zip(replay.pieces, replayed, strict=True):
        if ms and metrics.gpu_busy <= _ALWAYS_BUSY and piece.row.kind != "profiler":
            causes[cause_of(replay, piece)].append((piece, scale * ms))
    waits = [Wait(cause, sum(ms for _, ms in idle), _where(replay, idle)) for cause, idle in causes.items()]
    waits = sorted((wait for wait in waits if wait.ms >= least_ms), key=lambda wait: -wait.ms)
    sync_ms = sampled.ms(sampled.sync_idle_ns)
    if sampled.timeline:
        sync_ms = replay.step_ms - length_ms([piece._replace(syncs=0) for piece in replay.pieces])
    sync_ms = min(idle_ms, sync_ms)
    costs = metrics.costs(CPU).values() if sync_ms >= least_ms else ()
    return GpuWaits(waits[:2], [cost.name for cost in costs if cost.syncs >= 0.5], sync_ms)


def cause_of(replay: Replay, piece: Piece) -> str:
    row = piece.row
    if replay.parts.get(piece.owner) == "data" and row.kind != "transfer":
        return LOADER
    is_brief = row.self_ns / 1e6 < _LONGEST_LAUNCHING_MS * max(1, row.calls)
    launches = row.kind in _LAUNCHING or row.direction
    return LAUNCHES if launches and (is_brief or row.compiled or row.kind == "optimizer") else HOST


def _where(replay: Replay, idle: list[tuple[Piece, float]]) -> str:
    """The row with over half of it; or else the fewest broad parts of the step that have."""
    sampled, half_ms = replay.sampled, sum(ms for _, ms in idle) / 2
    rows: dict[tuple[str, ...], float] = defaultdict(float)
    parts: Counter[str] = Counter()
    for piece, ms in idle:
        rows[piece.path] += ms
        parts[piece.row.direction or " > ".join(piece.owner[1:]) or "step [self]"] += round(1e6 * ms)
    path = max(rows, key=rows.__getitem__)
    if rows[path] > half_ms and path in sampled.paths:
        index = sampled.paths.index(path)
        # A piece also holds its row's brief neighbours.
        if sampled.ms(sampled.rows[index].self_ns) > half_ms:
            return row_name(sampled, index)
    names, covered_ms = [], 0.0
    for name, ns in parts.most_common():
        names.append(name)
        if (covered_ms := covered_ms + ns / 1e6) > half_ms:
            break
    return " and ".join(names)
