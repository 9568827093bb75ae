"""What an idle GPU was waiting for."""

from dataclasses import dataclass

from .._record.model import Record
from .costs import Cost, costs_of
from .metrics import gpu_busy, gpu_ms
from .rows import module_tree

LOADER, LAUNCHES, HOST = "loader", "launches", "host"
_LAUNCHING = ("module", "recompute", "backward", "optimizer", "transfer")


@dataclass(frozen=True)
class Wait:
    cause: str
    ms: float
    row: str  # where most of it is


@dataclass(frozen=True)
class GpuWaits:
    busy: float
    busy_ms: float
    waits: list[Wait]
    # The rows that synchronize, and the idle time that would go if they did not.
    sync_rows: list[str]
    sync_ms: float


def gpu_waits(record: Record) -> GpuWaits | None:
    """The measured idle time of an ordinary step, shared out as a replay of the held steps suggests."""
    sampled, steps = module_tree(record), record.find(record.phase, "steps")
    busy, busy_ms = gpu_busy(record), gpu_ms(sampled)
    if busy is None or busy_ms is None or sampled is None or steps is None:
        return None
    found = list(costs_of(record).values())
    idle_ms = max(0.0, steps.step_ms - busy_ms)
    replayed_ms = sum(cost.idle_ms or 0 for cost in found)
    scale = idle_ms / replayed_ms if replayed_ms else 0.0
    causes: dict[str, list[Cost]] = {}
    for cost in found:
        if cost.idle_ms:
            causes.setdefault(_cause(cost), []).append(cost)
    waits = [
        Wait(cause, scale * sum(c.idle_ms or 0 for c in group), max(group, key=lambda c: c.idle_ms or 0).name)
        for cause, group in causes.items()
    ]
    syncing = sorted((cost for cost in found if cost.syncs >= 0.5), key=lambda cost: -cost.ms)
    return GpuWaits(
        busy,
        busy_ms,
        sorted((wait for wait in waits if wait.ms >= 0.03 * steps.step_ms), key=lambda wait: -wait.ms),
        [cost.name for cost in syncing],
        min(idle_ms, scale * sampled.ms(sampled.sync_idle_ns)),
    )


def _cause(cost: Cost) -> str:
    row = cost.row
    if cost.is_loader:
        return LOADER
    # A launch takes microseconds; a call that keeps the host for milliseconds is doing something else.
    is_brief = cost.ms * cost.tree.steps < 2 * max(1, row.calls) or row.compiled or row.kind == "optimizer"
    return LAUNCHES if (row.kind in _LAUNCHING or row.direction) and is_brief else HOST
