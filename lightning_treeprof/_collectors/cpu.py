"""Whether the training thread had a core when it wanted one, by the counts that Linux keeps."""

import os
import threading
import time
from typing import NamedTuple

import torch

from .._faults import is_from_signal
from .._record.model import CpuUse
from . import cgroup
from .base import Collector, Context, Draft

_MOST_THREADS = 256
# One of torch's threads wants a core for this share of the time, if operators keep it busy.
_BUSY = 0.5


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


def _all_threads_times() -> dict[int, tuple[int, int]]:
    try:
        threads = sorted(map(int, os.listdir("/proc/self/task")))[-_MOST_THREADS:]
    except OSError as error:
        if is_from_signal(error):
            raise
        return {}
    return {thread: times for thread in threads if (times := thread_times(thread))}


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
            draft.fields["cpu"] = CpuUse(
                used.wall_ns,
                used.running_ns,
                used.waiting_ns,
                used.process_ns,
                cores=self._cores,
                threads=self._threads,
                quota=self._quota.cores if self._quota else None,
                throttled_ns=used.throttled_ns if self._quota else None,
                longest_wait_ns=self._longest_wait_ns(used.wall_ns),
            )

    def _longest_wait_ns(self, wall_ns: int) -> int | None:
        """The training thread keeps its core, and spins, while it waits for a thread that has none."""
        if self._threads <= 1 or (before := self._all_at_start) is None:
            return None
        waits = []
        for thread, (running_ns, waiting_ns) in _all_threads_times().items():
            ran_before_ns, waited_before_ns = before.get(thread, (0, 0))
            if running_ns + waiting_ns - ran_before_ns - waited_before_ns >= _BUSY * wall_ns:
                waits.append(waiting_ns - waited_before_ns)
        return max(waits, default=None)

    def new_epoch(self) -> None:
        self.flush(wait=False)
        self._start = self._read()
        computes_in_threads = self._start and self._threads > 1 and not torch.cuda.is_initialized()
        self._all_at_start = _all_threads_times() if computes_in_threads else None
