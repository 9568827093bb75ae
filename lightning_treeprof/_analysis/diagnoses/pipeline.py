"""A loader and the steps that it feeds, to see what more workers or cheaper batches would do."""

import math
from typing import NamedTuple

from ..._record.model import Loader, Record, Tree
from ..metrics import Metrics
from .gains import saved_ns
from .startup import batches_of, steady_wait_ns

MOST_WORKERS = 32
# What taking a ready batch from a worker costs the training thread: as a rule, and at most.
HANDOVER_NS, _MOST_HANDOVER_NS = 1e6, 3e6
# From here, handing a batch over is a fault in itself.
SLOW_HANDOVER_NS = 10e6
# Batches vary, so workers have to be this much faster than the step to stay ahead of it.
_HEADROOM = 1.3
# Workers that use less than this share of a core mostly wait, for a disk or a network.
_WAITING_SHARE = 0.5
# Where a record does not say, ranks are taken to be this many to a machine.
_RANKS_TO_A_MACHINE = 8


class Pipeline(NamedTuple):
    """Times are for one batch."""

    loader: Loader
    wait_ns: float
    exposed_ns: float  # the part of the wait that the GPU does not hide
    handover_ns: float
    making_ns: float
    cpu_share: float  # of making it
    step_ns: float  # without the exposed wait
    host_ns: float  # without any of the wait
    step_cores: float  # that the host's part keeps busy
    cores: float  # of this rank

    def period_ns(self, workers: int) -> float:
        """The slowest sets the pace: the GPU, the host, the workers, or the cores that those two share."""
        host_ns = self.host_ns + self.handover_ns
        cpu_ns = self.making_ns * self.cpu_share + host_ns * self.step_cores
        return max(self.step_ns, host_ns, self.making_ns / workers, cpu_ns / max(1.0, self.cores))

    def saved_ns(self, workers: int) -> float:
        """Over all its passes. Each waits for its first batch, and then batches come a round at a time."""
        passes = max(1, self.loader.passes)
        later = max(0, round(self.loader.batches / passes) - 1)
        rounds_ns = later // workers * self.making_ns + later % workers * self.step_ns
        new_ns = max(rounds_ns, later * self.period_ns(workers))
        return passes * (later * (self.step_ns + self.exposed_ns) - new_ns)

    def best_workers(self) -> int:
        """The fewest that keep up with the step, as far as the cores allow."""
        most = max(1, int(self.cores))
        if self.loader.workers >= most and self.cpu_share < _WAITING_SHARE:
            most = min(4 * self.loader.workers, int(self.cores / max(0.1, self.cpu_share)))
        needed = math.ceil(_HEADROOM * self.making_ns / self.period_ns(MOST_WORKERS))
        return max(1, min(needed, most, MOST_WORKERS))


def pipeline_of(metrics: Metrics, steps: Tree, loader: Loader) -> Pipeline:
    """For a loader that gave more batches than the first of each pass."""
    record, settings = metrics.record, metrics.record.settings
    wait_ns = steady_wait_ns(loader)
    per_step = max(1, round(loader.batches / all_steps(record, steps)))
    host_ns = max(0.0, steps.total_ns - _all_waits_ns(record, steps)) / steps.steps / per_step
    exposed = min(wait_ns, exposed_ns(metrics, steps, wait_ns * per_step) / per_step)
    making_ns, handover_ns = wait_ns, HANDOVER_NS
    if loader.workers > 0:
        making_ns, handover_ns = _with_workers(record, steps, loader, host_ns, wait_ns)
    # On a busy machine, a batch that uses little of a core may be waiting for one.
    cpu_share = (
        1.0 if loader.cpu_share is None or record.is_contended else min(1.0, max(0.0, loader.cpu_share))
    )
    cores = max(1, loader.cores) / (
        settings.ranks_on_cores or min(_RANKS_TO_A_MACHINE, max(1, record.world_size))
    )
    threads = 1 if metrics.gpu_ms is not None else settings.torch_threads or 1
    # A step is partly Python, which runs on one core however many threads torch has.
    step_cores = (1 + min(threads, cores)) / 2
    step_ns = host_ns + wait_ns - exposed
    return Pipeline(
        loader, wait_ns, exposed, handover_ns, making_ns, cpu_share, step_ns, host_ns, step_cores, cores
    )


def _with_workers(
    record: Record, steps: Tree, loader: Loader, host_ns: float, wait_ns: float
) -> tuple[float, float]:
    """The time to make a batch, and to hand it over."""
    timed, row = batches_of(record, loader), data_row(steps)
    shortest_ns = (steps.rows[row].min_ns if row else None) or 0
    # Workers that are waited for are never idle, so their pace tells more than a few timed batches.
    paced_ns = loader.workers * (host_ns + wait_ns)
    timed_ns = timed.step_ms * 1e6 if timed else paced_ns
    keeps_up = _HEADROOM * timed_ns < loader.workers * host_ns
    if keeps_up and (wait_ns < SLOW_HANDOVER_NS or shortest_ns > wait_ns / 2 or record.is_contended):
        return timed_ns, wait_ns
    handover_ns = max(HANDOVER_NS, shortest_ns) if shortest_ns < _MOST_HANDOVER_NS else HANDOVER_NS
    return paced_ns if timed_ns > 0.8 * paced_ns else 0.9 * paced_ns, handover_ns


def data_row(steps: Tree) -> int:
    """The root in a plain loop that has none."""
    rows = [index for index, row in enumerate(steps.rows) if "data" in (row.kind, row.part)]
    return max(rows, key=steps.cpu_ns.__getitem__, default=0)


def exposed_ns(metrics: Metrics, steps: Tree, wait_ns: float) -> float:
    """The part of each step's wait that the GPU does not hide."""
    return saved_ns(metrics, steps.phase, {steps.paths[data_row(steps)]: wait_ns / 1e6}) / steps.steps


def all_steps(record: Record, steps: Tree) -> int:
    """With those that are booked apart."""
    apart = [record.find(phase, "steps") for phase in ("warmup", "probed") if steps.phase == record.phase]
    return steps.steps + sum(max(0, tree.steps) for tree in apart if tree)


def _all_waits_ns(record: Record, steps: Tree) -> float:
    if row := data_row(steps):
        return steps.cpu_ns[row]
    loaders = (loader for loader in record.loaders if loader.phase == steps.phase and not loader.in_thread)
    return (
        sum(loader.start_ns + loader.wait_ns for loader in loaders) * steps.steps / all_steps(record, steps)
    )
