"""What an idle GPU was waiting for."""

from typing import NamedTuple

from .costs import CPU, Cost
from .metrics import Metrics

LOADER, LAUNCHES, HOST = "loader", "launches", "host"
_LAUNCHING = ("module", "recompute", "backward", "optimizer", "transfer")
_LEAST_SHARE = 0.03
_ALWAYS_BUSY = 0.95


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
    """The measured idle time of an ordinary step, shared out as a replay of the sampled steps suggests."""
    sampled, steps, busy, busy_ms = metrics.sampled, metrics.steps, metrics.gpu_busy, metrics.gpu_ms
    if busy is None or busy_ms is None or sampled is None or steps is None:
        return None
    costs = metrics.costs(CPU).values()
    idle_ms = max(0.0, steps.step_ms - busy_ms)
    replayed_ms = sum(cost.idle_ms or 0 for cost in costs)
    scale = idle_ms / replayed_ms if replayed_ms else 0.0
    causes: dict[str, list[Cost]] = {}
    for cost in costs:
        if cost.idle_ms and busy <= _ALWAYS_BUSY:
            causes.setdefault(_cause(cost), []).append(cost)
    waits = [
        Wait(cause, scale * sum(c.idle_ms or 0 for c in group), max(group, key=lambda c: c.idle_ms or 0).name)
        for cause, group in causes.items()
    ]
    waits = sorted((w for w in waits if w.ms >= _LEAST_SHARE * steps.step_ms), key=lambda wait: -wait.ms)
    sync_ms = min(idle_ms, scale * sampled.ms(sampled.sync_idle_ns))
    syncing_matters = sync_ms >= _LEAST_SHARE * busy_ms / (busy or 1)
    return GpuWaits(waits[:2], [c.name for c in costs if syncing_matters and c.syncs >= 0.5], sync_ms)


def _cause(cost: Cost) -> str:
    row = cost.row
    if cost.is_loader:
        return LOADER
    # A launch takes microseconds; a call that keeps the host for milliseconds is doing something else.
    is_brief = cost.ms * cost.tree.steps < 2 * max(1, row.calls) or row.compiled or row.kind == "optimizer"
    return LAUNCHES if (row.kind in _LAUNCHING or row.direction) and is_brief else HOST
