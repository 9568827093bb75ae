"""What removing some work saves of an epoch, once overlap is allowed for."""

from collections.abc import Mapping

from ..._record.model import Path, Record
from ..metrics import Metrics
from .diagnosis import Gain

# Where a rule knows no better: the range around a gain, as a share of it.
_MARGIN = 0.15


def gain_of(record: Record, ns: float, low_ns: float | None = None, high_ns: float | None = None) -> Gain:
    """Of wall time that the epoch would be shorter by."""
    low_ns = (1 - _MARGIN) * ns if low_ns is None else low_ns
    high_ns = (1 + _MARGIN) * ns if high_ns is None else high_ns
    return Gain(*(min(100.0, max(0.0, 100 * part / (record.wall_ns or 1))) for part in (ns, low_ns, high_ns)))


def saved_ns(metrics: Metrics, phase: str, host_ms: Mapping[Path, float]) -> float:
    """The wall time that the epoch saves if the host spends this much less, each step, in these rows."""
    if (steps := metrics.record.find(phase, "steps")) is None:
        return 0.0
    gpu_ms = metrics.gpu_ms if phase == metrics.record.phase else None
    return 1e6 * steps.steps * max(0.0, min(sum(host_ms.values()), steps.step_ms - (gpu_ms or 0.0)))
