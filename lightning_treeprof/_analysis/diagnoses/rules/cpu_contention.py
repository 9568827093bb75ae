"""The training thread is ready to run, and has no core."""

import math
from collections.abc import Iterator

from ...._figures import plural
from ...._record.model import CpuUse, Record
from ...metrics import Metrics
from ..computing import computing_of, with_cold_caches
from ..diagnosis import Diagnosis, Place
from ..gains import gain_of, gain_within, saved_ns

_LEAST_SHARE, _LEAST_NS = 0.15, 200e6
# A job that uses this share of its cores has crowded itself out.
_FULL = 0.75
# A usual core: its time for an operator, and its FLOPs and bytes in a millisecond. More cores gain less.
_OPERATOR_MS, _FLOPS, _BYTES, _SCALING = 0.05, 8e7, 7e6, 0.75
# Smaller operators run in one thread.
_PARALLEL_BYTES = 30_000


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    record, steps, cpu = metrics.record, metrics.steps, metrics.record.cpu
    if not (cpu and steps) or record.contention < _LEAST_SHARE or record.contention * cpu.wall_ns < _LEAST_NS:
        return
    if (advice := _advice(record, cpu)) is None:
        return
    (title, fix), share = advice, _lost_share(metrics, cpu)
    host_ms = {path: share * steps.ms(row.self_ns) for path, row in zip(steps.paths, steps.rows, strict=True)}
    saved = saved_ns(metrics, record.phase, host_ms) + share * (record.wall_ns - steps.total_ns)
    saved = with_cold_caches(metrics, saved) if cpu.threads == 1 else saved
    yield Diagnosis(
        "cpu_contention",
        title,
        f"Training waited for a core for {record.contention:.0%} of the epoch, with "
        f"{plural(cpu.threads, 'torch thread')} on {plural(cpu.cores, 'core')}.",
        fix,
        Place.of(steps),
        gain_within(record, saved, 0.7 * saved, 1.15 * saved) if cpu.threads > 1 else gain_of(record, saved),
    )


def _advice(record: Record, cpu: CpuUse) -> tuple[str, str] | None:
    """The title and the fix."""
    if cpu.quota and cpu.quota > 0 and (cpu.throttled_ns or 0) >= cpu.waiting_share * cpu.wall_ns / 2:
        cores = max(1, math.floor(cpu.quota))
        fewer = f"Try torch.set_num_threads({cores}), or raise" if cpu.threads > cores else "Raise"
        return f"The job is throttled by its quota of {cpu.quota:.3g} CPUs", f"{fewer} the quota."
    if cpu.threads > cpu.cores > 0:
        return "Torch has more threads than cores", f"Try torch.set_num_threads({cpu.cores})."
    if cpu.threads > 1:
        fix = f"Try torch.set_num_threads({_free_cores(cpu)}), or give the job cores of its own."
        return "Torch's threads compete with other work for cores", fix
    # Its own workers' time would have to be spent anyway.
    if cpu.process_ns + _workers_ns(record) >= _FULL * cpu.cores * cpu.wall_ns:
        return None
    return "Other processes take the training thread's core", "Stop them, or give the job its own cores."


def _free_cores(cpu: CpuUse) -> int:
    if cpu.threads > cpu.cores > 0:
        return cpu.cores
    return max(1, min(cpu.threads // 2, cpu.process_ns // cpu.wall_ns))


def _lost_share(metrics: Metrics, cpu: CpuUse) -> float:
    """Of the host's time. An operator ends with its slowest thread, and the others spin until then.

    So with several threads, running is no sign of work, and the operators' size must say what they need.
    """
    running = 1 - cpu.waiting_share
    if cpu.threads <= 1 or metrics.record.device or (computing := computing_of(metrics)) is None:
        return 1 - running
    tree, cores = computing.tree, max(1.0, min(_free_cores(cpu), cpu.quota or math.inf))
    whole_ms = parallel_ms = needed_ms = 0.0
    for row, work in zip(tree.rows, computing.work, strict=True):
        ms = tree.ms(row.self_ns) if row.kind != "profiler" else 0.0
        whole_ms += ms
        if work.bytes > _PARALLEL_BYTES * work.operators:
            parallel_ms += ms
            needed_ms += _OPERATOR_MS * work.operators
            needed_ms += (work.flops / _FLOPS + work.bytes / _BYTES) / cores**_SCALING
    least_ms = parallel_ms * running ** (2 * cpu.threads)
    kept_ms = running * (whole_ms - parallel_ms) + min(running * parallel_ms, max(least_ms, needed_ms))
    return 1 - kept_ms / whole_ms if whole_ms else 1 - running


def _workers_ns(record: Record) -> float:
    """The CPU time of all the batches that workers made."""
    made = {(tree.phase, tree.rows[0].name): tree.step_ms for tree in record.trees if tree.tree == "worker"}
    return sum(
        1e6 * made.get((loader.phase, loader.name), 0) * loader.batches * (loader.cpu_share or 1)
        for loader in record.loaders
        if loader.workers
    )
