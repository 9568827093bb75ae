"""A record's memory: the parts of its peak, its growth from step to step, and where it ran out."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec.structs import asdict

from .._record.model import Holder, MemoryReading, Record

ALLOCATED, RESIDENT = "allocated", "resident"

_LEAST_READINGS = 8
# Tensors explain growth if their size is within this factor of it.
_EXPLAINS = 4
# Growth over the readings that is worth a remark. The heap's own caching moves the process's size.
_NOTABLE_BYTES = {ALLOCATED: 1e6, RESIDENT: 50e6}


class Growth(NamedTuple):
    bytes: int  # at the last reading
    per_step: float | None = None
    # It rose throughout, by an amount that matters, and was not levelling off.
    is_notable: bool = False


def growth_of(readings: Sequence[MemoryReading]) -> dict[str, Growth]:
    """Of each amount that was read."""
    found, by_step = {}, sorted({reading.step: reading for reading in readings}.items())
    allocated = [(step, r.requested or r.allocated) for step, r in by_step if r.allocated is not None]
    if allocated:
        last = by_step[-1][1].allocated
        found[ALLOCATED] = _growth(allocated, _NOTABLE_BYTES[ALLOCATED])._replace(bytes=last or 0)
    if resident := [(step, r.resident) for step, r in by_step if r.resident is not None]:
        found[RESIDENT] = _growth(resident, _NOTABLE_BYTES[RESIDENT])
    return found


def _growth(points: list[tuple[int, int]], notable_bytes: float) -> Growth:
    """The median slope between each quarter's low and the next's, which no spike or single jump can move."""
    if (count := len(points)) < _LEAST_READINGS:
        return Growth(points[-1][1])
    quarters = (points[count * quarter // 4 : count * (quarter + 1) // 4] for quarter in range(4))
    lows = [min(quarter, key=lambda point: point[1]) for quarter in quarters]
    slopes = [(then[1] - first[1]) / (then[0] - first[0]) for first, then in pairwise(lows)]
    per_step = statistics.median(slopes)
    is_steady = min(slopes) > 0 and slopes[-1] >= per_step / 2
    rise = min(per_step * (points[-1][0] - points[0][0]), points[-1][1] - lows[0][1])
    return Growth(points[-1][1], per_step, is_steady and rise >= notable_bytes)


def leaking_row(record: Record) -> Holder | None:
    """The row whose tensors stay, if they explain a good part of the growth."""
    growth = growth_of(record.memory_readings)
    per_step = next((growth[name].per_step for name in (ALLOCATED, RESIDENT) if name in growth), None)
    # One that is far larger than a step's growth was set up once.
    retained = record.memory.retained if record.memory and per_step else ()
    found = [holder for holder in retained if holder.bytes <= _EXPLAINS * (per_step or 0)]
    return (
        found[0] if found and _EXPLAINS * sum(holder.bytes for holder in found) >= (per_step or 0) else None
    )


def peak_dict(record: Record) -> dict[str, int | None] | None:
    memory = record.out_of_memory.memory if record.out_of_memory else record.memory
    return None if memory is None else {"peak_bytes": memory.total, **memory.parts}


def growth_dict(record: Record) -> dict[str, Any]:
    found, row = growth_of(record.memory_readings), leaking_row(record)
    figures: dict[str, Any] = {}
    for name in (ALLOCATED, RESIDENT):
        figures[f"{name}_bytes"] = found[name].bytes if name in found else None
        figures[f"{name}_bytes_per_step"] = found[name].per_step if name in found else None
    return figures | {"retained_by": row and row.name, "source": row and row.source}


def failure_dict(record: Record) -> dict[str, Any] | None:
    if (failure := record.out_of_memory) is None:
        return None
    holders = {holder.name: holder.bytes for holder in failure.memory.holders}
    figures = {name: value for name, value in asdict(failure).items() if name != "memory"}
    return figures | {"device_bytes": record.device_bytes, "holders": holders}
