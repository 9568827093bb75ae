"""The training thread is ready to run, and has no core."""

import math
from collections.abc import Iterator

from ...._figures import plural
from ...._record.model import CpuUse, Record
from ...metrics import Metrics
from ..computing import computing_of
from ..diagnosis import Diagnosis, Place
from ..gains import gain_of, saved_ns

_LEAST_SHARE, _LEAST_NS = 0.15, 200e6
# A job that uses this share of its cores has crowded itself out.
_FULL = 0.75
# A fast core: its time for an operator, and its FLOPs in a millisecond.
_OPERATOR_MS, _FLOPS = 0.01, 5e7


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    record, steps, cpu = metrics.record, metrics.steps, metrics.record.cpu
    if not (cpu and steps) or record.contention < _LEAST_SHARE or record.contention * cpu.wall_ns < _LEAST_NS:
        return
    if (advice := _advice(record, cpu)) is None:
        return
    title, fix, share = advice
    if cpu.threads > 1:
        share = max(0.0, min(share, 1 - _least_step_ms(metrics, cpu) / (steps.step_ms or 1)))
    host_ms = {path: share * steps.ms(row.self_ns) for path, row in zip(steps.paths, steps.rows, strict=True)}
    saved = saved_ns(metrics, record.phase, host_ms) + share * (record.wall_ns - steps.total_ns)
    yield Diagnosis(
        "cpu_contention",
        title,
        f"The training thread waited for a core for {record.contention:.0%} of the epoch, with "
        f"{plural(cpu.threads, 'torch thread')} on {plural(cpu.cores, 'core')}.",
        fix,
        Place.of(steps),
        gain_of(record, saved, *((0.6 * saved, 1.3 * saved) if cpu.threads > 1 else ())),
    )


def _advice(record: Record, cpu: CpuUse) -> tuple[str, str, float] | None:
    """The title, the fix, and the share of the host's time that it saves."""
    waiting = record.contention
    # An operator ends with its slowest thread, so a wait of any one holds up the rest.
    team = 1 - (1 - waiting) ** max(1, cpu.threads)
    if cpu.quota and cpu.quota > 0 and (cpu.throttled_ns or 0) >= waiting * cpu.wall_ns / 2:
        cores = max(1, math.floor(cpu.quota))
        fewer = f"Try torch.set_num_threads({cores}), or raise" if cpu.threads > cores else "Raise"
        return f"The job is throttled by its quota of {cpu.quota:.3g} CPUs", f"{fewer} the quota.", waiting
    if cpu.threads > cpu.cores > 0:
        return "Torch has more threads than cores", f"Try torch.set_num_threads({cpu.cores}).", waiting
    if cpu.threads > 1:
        threads = max(1, min(cpu.threads // 2, int(cpu.process_ns / cpu.wall_ns)))
        fix = f"Try torch.set_num_threads({threads}), or give the job cores of its own."
        return "Torch's threads compete with other work for cores", fix, team
    # Its own workers' time would have to be spent anyway.
    if cpu.process_ns + _workers_ns(record) >= _FULL * cpu.cores * cpu.wall_ns:
        return None
    return (
        "Other processes take the training thread's core",
        "Stop them, or give the job its own cores.",
        waiting,
    )


def _least_step_ms(metrics: Metrics, cpu: CpuUse) -> float:
    """What the step's operators need on the cores that the job gets, since threads that spin hide that."""
    if metrics.record.device or (computing := computing_of(metrics)) is None:
        return 0.0
    cores = max(1.0, cpu.process_ns / cpu.wall_ns)
    return sum(work.operators * _OPERATOR_MS + work.flops / _FLOPS / cores for work in computing.work)


def _workers_ns(record: Record) -> float:
    """The CPU time of all the batches that workers made."""
    made = {(tree.phase, tree.rows[0].name): tree.step_ms for tree in record.trees if tree.tree == "worker"}
    return sum(
        1e6 * made.get((loader.phase, loader.name), 0) * loader.batches * (loader.cpu_share or 1)
        for loader in record.loaders
        if loader.workers
    )
