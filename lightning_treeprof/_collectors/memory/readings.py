"""Allocated and resident memory between steps, as a short series that can show a leak."""

import os
from typing import NamedTuple

from ... import _torch_private as torch_private
from ..._faults import is_from_signal
from ..._record.model import MemoryReading
from .. import cgroup

# An epoch keeps up to twice this many, evenly spread. One with fewer takes the rest from earlier epochs.
_KEPT = 16


class Usage(NamedTuple):
    allocated: int | None = None
    peak: int | None = None
    reserved: int | None = None
    requested: int | None = None


def gpu_usage(device: int | None) -> Usage:
    """The allocator's own counts of bytes. Asking makes no call to the device."""
    try:
        if device is None or not (stats := torch_private.allocator_stats(device)):
            return Usage()
    except RuntimeError as error:  # A pluggable allocator keeps none.
        if is_from_signal(error):
            raise
        return Usage()
    allocated, reserved, requested = (
        stats[f"{name}_bytes"]["all"] for name in ("allocated", "reserved", "requested")
    )
    # Only the native allocator counts requests.
    return Usage(allocated["current"], allocated["peak"], reserved["current"], requested["current"] or None)


def resident_bytes() -> int | None:
    """Other systems give only the peak, which never falls."""
    pages = cgroup.read("/proc/self/statm").split()
    return int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else None


class Readings:
    def __init__(self) -> None:
        self._earlier: tuple[MemoryReading, ...] = ()
        self._epoch: tuple[MemoryReading, ...] = ()

    def add(self, reading: MemoryReading) -> None:
        series = [*self._epoch, reading]
        if len(series) > 2 * _KEPT:
            del series[min(range(1, len(series) - 1), key=lambda i: series[i + 1].step - series[i - 1].step)]
        self._epoch = tuple(series)

    def series(self) -> tuple[MemoryReading, ...]:
        epoch = self._epoch
        return epoch if len(epoch) >= _KEPT else (*self._earlier, *epoch)[-_KEPT:]

    def new_epoch(self) -> None:
        self._earlier, self._epoch = self.series(), ()
