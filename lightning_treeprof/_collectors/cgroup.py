"""The cores that a job may run on, and its container's quota of them, past which it is stopped."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .._faults import is_from_signal

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files that give a quota and its period, in cgroups v2 and v1.
_QUOTAS = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_THROTTLED_UNITS_NS = {"throttled_usec": 1000, "throttled_time": 1}


class Quota(NamedTuple):
    cores: float
    folder: Path

    def throttled_ns(self) -> int:
        lines = (line.partition(" ") for line in read(self.folder / "cpu.stat").splitlines())
        units = _THROTTLED_UNITS_NS
        return sum(units[name] * int(value) for name, _, value in lines if name in units and value.isdigit())


def read(path: str | Path) -> str:
    """A small file of the kernel's; empty on a system without it."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096).decode(errors="replace")
    except OSError as error:
        if is_from_signal(error):
            raise
        return ""


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota() -> Quota | None:
    """The tightest of its own group's and of those around it."""
    return _cpu_quota(ROOT, MEMBERSHIP)


@cache
def _cpu_quota(root: Path, membership: Path) -> Quota | None:
    quotas = []
    for folder in _folders(root, membership):
        for names in _QUOTAS:
            numbers = [int(word) for name in names for word in read(folder / name).split() if word.isdigit()]
            if len(numbers) == 2 and all(numbers):
                quotas.append(Quota(numbers[0] / numbers[1], folder))
    return min(quotas, default=None)


def _folders(root: Path, membership: Path) -> Iterator[Path]:
    """In a container the root is its own group, whatever name the list gives it."""
    yield from (root, root / "cpu")
    for line in read(membership).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            top, below = root / "cpu" if controllers else root, Path(group.lstrip("/"))
            yield from (top / folder for folder in (below, *below.parents)[:-1])
