"""The host cannot launch the model's small kernels as fast as the GPU runs them."""

from collections.abc import Iterator

from ...._figures import number
from ...gpu_waits import LAUNCHES, cause_of
from ...metrics import Metrics
from ...replay import Piece, Replay, replay_of
from ..diagnosis import Diagnosis, Place
from ..gains import gain_within

# The host's and the GPU's time in a compiled model, as shares of the eager ones: likely, at worst, at best.
_WITH_GRAPHS = ((0.15, 0.8), (0.3, 1.0), (0.05, 0.6))
_WITHOUT_GRAPHS = ((0.65, 0.8), (0.85, 1.0), (0.45, 0.6))
# Compiling is not worth its trouble unless launching alone costs this share of the step.
_LEAST_SHARE = 0.15
# Host time beyond this for each operator is not launching.
_MOST_MS_AN_OPERATOR = 0.1


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    record = metrics.record
    replay = replay_of(record, record.phase)
    # A model that replays CUDA graphs has no count of operators, though its record has the other counts.
    if replay is None or metrics.is_gpu_bound or any("replayed CUDA graph" in note for note in record.notes):
        return
    pieces = [piece for piece in replay.pieces if _launches(replay, piece)]
    host_ms, gpu_ms = sum(p.host_ms for p in pieces), sum(p.gpu_ms for p in pieces)
    sampled, changed = replay.sampled, set(map(id, pieces))
    counts = zip(sampled.rows, sampled.column("self_operators"), strict=True)
    operators = sum(count or 0 for row, count in counts if row.direction) / sampled.steps
    if host_ms <= gpu_ms or not gpu_ms:
        return
    launching = min(1.0, _MOST_MS_AN_OPERATOR * operators / host_ms) if operators > 0 else 1.0

    def saved_ns(host: float, gpu: float) -> float:
        host = 1 - launching * (1 - host)
        return replay.saved_ns(
            lambda p: p._replace(host_ms=host * p.host_ms, gpu_ms=gpu * p.gpu_ms) if id(p) in changed else p
        )

    is_compiled = 2 * sum(p.host_ms for p in pieces if p.row.compiled) > host_ms
    has_fixed_shapes = record.work is None or record.work.holds
    if saved_ns(0.0, 1.0) < _LEAST_SHARE * replay.steps.total_ns or (is_compiled and not has_fixed_shapes):
        return
    shares = _WITH_GRAPHS if has_fixed_shapes else _WITHOUT_GRAPHS
    what = f"{operators:,.0f} operators" if operators > 0 else "the model's kernels"
    how = 'torch.compile(model, mode="reduce-overhead")' if has_fixed_shapes else "torch.compile(model)"
    model = next((row for row in sampled.rows if row.kind == "module"), None)
    yield Diagnosis(
        "launch_bound",
        "The host cannot launch small kernels fast enough",
        f"It takes {number(host_ms)} ms a step to launch {what}, which the GPU runs in {number(gpu_ms)} ms.",
        f"Try {how}, or a larger batch.",
        Place.of(replay.steps),
        gain_within(record, *(saved_ns(host, 1.0 if is_compiled else gpu) for host, gpu in shares)),
        model.source if model and model.source and "-packages" not in model.source else None,
    )


def _launches(replay: Replay, piece: Piece) -> bool:
    return piece.row.direction is not None and cause_of(replay, piece) == LAUNCHES
