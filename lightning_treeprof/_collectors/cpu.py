"""Whether the training thread had a core when it wanted one, by the counts that Linux keeps."""

import threading
import time
from typing import NamedTuple

import torch

from .._record.model import CpuUse
from . import cgroup
from .base import Collector, Context, Draft


class _Reading(NamedTuple):
    wall_ns: int
    running_ns: int
    waiting_ns: int
    process_ns: int
    throttled_ns: int


def thread_times(thread: int) -> tuple[int, int] | None:
    """The nanoseconds that it has run, and has waited for a core."""
    fields = cgroup.read(f"/proc/self/task/{thread}/schedstat").split()
    # A kernel that keeps no such counts may still have the file, with zeros.
    return (int(fields[0]), int(fields[1])) if len(fields) == 3 and fields[2] != "0" else None


class CpuCollector(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._thread = threading.get_native_id()
        self._quota = cgroup.cpu_quota()
        self.new_epoch()

    def _read(self) -> _Reading | None:
        if (times := thread_times(self._thread)) is None:
            return None
        throttled_ns = self._quota.throttled_ns() if self._quota else 0
        return _Reading(self.context.log.clock(), *times, time.process_time_ns(), throttled_ns)

    def flush(self, *, wait: bool) -> None:
        # Both are the calling thread's own, and another thread may make the report.
        self._threads = torch.get_num_threads()
        self._cores = cgroup.allowed_cores()

    def report(self, draft: Draft) -> None:
        if (start := self._start) and (end := self._read()):
            used = _Reading(*(now - then for now, then in zip(end, start, strict=True)))
            quota = (self._quota.cores, used.throttled_ns) if self._quota else (None, None)
            times = used.wall_ns, used.running_ns, used.waiting_ns, used.process_ns
            draft.fields["cpu"] = CpuUse(*times, self._cores, self._threads, *quota)

    def new_epoch(self) -> None:
        self.flush(wait=False)
        self._start = self._read()
