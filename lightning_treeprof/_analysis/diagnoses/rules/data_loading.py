"""Steps wait for their batches."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...._figures import plural
from ...._record.model import STEP_PHASES, Loader, Record, Tree
from ...metrics import Metrics
from ..chores import LEAST_NS, SYMPTOMS
from ..diagnosis import Diagnosis, Place
from ..gains import gain_of, saved_ns
from ..startup import batches_of, startup_ns
from ..wording import Culprit, culprit_in, duration, short, users

# What taking a batch from a worker costs the training thread, and what starting and stopping a worker does.
_HANDOVER_NS, _START_NS = 0.5e6, 15e6
# The wait for a batch below which workers would gain little, and the batches that it takes to tell.
_LEAST_WAIT_NS, _LEAST_BATCHES = 2e6, 4
# Batches vary, so workers have to be this much faster than the step to stay ahead of it.
_HEADROOM = 1.2
_MOST_WORKERS = 32
# Workers that use less than this share of a core mostly wait, for a disk or a network.
_WAITING_SHARE = 0.5


class _Pipeline(NamedTuple):
    """A loader and the steps that it feeds. Times are for one batch."""

    loader: Loader
    making_ns: float
    step_ns: float  # without its wait; on a GPU, no less than the GPU needs
    step_cores: float  # that the step keeps busy
    cores: float  # of this rank

    @property
    def cpu_share(self) -> float:
        share = self.loader.cpu_share
        return 1.0 if share is None else min(1.0, max(0.0, share))

    def period_ns(self, workers: int) -> float:
        """The slowest of three sets the pace: the step, the workers, or the cores that both share."""
        cpu_ns = self.making_ns * self.cpu_share + self.step_ns * self.step_cores
        return max(self.step_ns + _HANDOVER_NS, self.making_ns / workers, cpu_ns / max(1.0, self.cores))

    def total_ns(self, workers: int) -> float:
        """Of all its passes. Each waits for its first batch, and then batches come a round at a time."""
        passes = max(1, self.loader.passes)
        batches = max(1, round(self.loader.batches / passes))
        rounds_ns = (
            math.ceil(batches / workers) * self.making_ns + ((batches - 1) % workers + 1) * self.step_ns
        )
        steady_ns = self.making_ns + (batches - 1) * self.period_ns(workers) + self.step_ns
        return passes * max(rounds_ns, steady_ns)

    def best_workers(self) -> int:
        """The fewest that keep up with the step, as far as the cores allow."""
        most = max(1, int(self.cores))
        if self.loader.workers >= most and self.cpu_share < _WAITING_SHARE:
            most = min(4 * self.loader.workers, int(self.cores / max(0.1, self.cpu_share)))
        needed = math.ceil(_HEADROOM * self.making_ns / self.period_ns(_MOST_WORKERS))
        return max(1, min(needed, most, _MOST_WORKERS))


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    record = metrics.record
    for phase in STEP_PHASES:
        if (steps := record.find(phase, "steps")) is None or steps.steps < 1:
            continue
        loaders = [loader for loader in record.loaders if loader.phase == phase and not loader.in_thread]
        found = [one for loader in loaders if (one := _of_loader(metrics, steps, loader, loaders))]
        yield from found or _of_rows(metrics, steps, sum(loader.wait_ns for loader in loaders))


def _data_row(steps: Tree) -> int:
    """The root in a plain loop that has none."""
    rows = [n for n, row in enumerate(steps.rows) if row.kind == "data" or row.part == "data"]
    return max(rows, key=steps.cpu_ns.__getitem__, default=0)


def _exposed_ns(metrics: Metrics, steps: Tree, wait_ns: float) -> float:
    """The part of each step's wait that the GPU does not hide."""
    if wait_ns <= 0:
        return 0.0
    return saved_ns(metrics, steps.phase, {steps.paths[_data_row(steps)]: wait_ns / 1e6}) / steps.steps


def _of_loader(metrics: Metrics, steps: Tree, loader: Loader, loaders: list[Loader]) -> Diagnosis | None:
    record, later = metrics.record, loader.batches - loader.passes
    if later < _LEAST_BATCHES or loader.wait_ns < max(LEAST_NS, _LEAST_WAIT_NS * later):
        return None
    batches, wait_ns = batches_of(record, loader), loader.wait_ns / later
    pipeline, exposed_ns = _pipeline(metrics, steps, loader, loaders)
    culprit = culprit_in(batches, 0) if batches else _culprit_in_step(steps)
    fix, ns = _more_workers(record, pipeline, exposed_ns)
    if loader.workers and ns < 0.25 * exposed_ns * later:
        fix, ns = _cheaper_batches(pipeline, culprit, exposed_ns)
    who = f"With {plural(loader.workers, 'worker')}, each" if loader.workers else "With no workers, it"
    takes = f"{who} takes {duration(pipeline.making_ns)} to make a batch{f', {culprit}' if culprit else ''}"
    hidden = (
        f"; the GPU hides {1 - exposed_ns / wait_ns:.0%} of the wait" if exposed_ns < 0.8 * wait_ns else ""
    )
    index = _data_row(steps)
    return Diagnosis(
        "data_loading",
        _title(steps, wait_ns),
        f"{takes}{hidden}.",
        fix,
        Place.of(steps, index or _function_row(steps)),
        gain_of(record, ns),
        (culprit and culprit.source) or users(loader.source),
        SYMPTOMS if index or _function_row(steps) else (),
    )


def _title(steps: Tree, wait_ns: float) -> str:
    return f"Each {steps.phase} step waits {duration(wait_ns)} for data"


def _function_row(steps: Tree) -> int:
    """Where a plain loop with no workers and no row for data makes its batches."""
    names = (".__getitem__", ".__getitems__", ".__iter__", "Iter.__next__")
    rows = [n for n, row in enumerate(steps.rows) if row.kind == "function" and row.name.endswith(names)]
    return max(rows, key=steps.cpu_ns.__getitem__, default=0)


def _culprit_in_step(steps: Tree) -> Culprit | None:
    if index := _data_row(steps):
        return culprit_in(steps, index)
    if index := _function_row(steps):
        row = steps.rows[index]
        return culprit_in(steps, index) or Culprit(row.name, 1.0, users(row.source))
    return None


def _pipeline(
    metrics: Metrics, steps: Tree, loader: Loader, loaders: list[Loader]
) -> tuple[_Pipeline, float]:
    """With the wait for each batch that the GPU does not hide."""
    record, settings = metrics.record, metrics.record.settings
    wait_ns = loader.wait_ns / (loader.batches - loader.passes)
    if index := _data_row(steps):
        all_waits_ns = float(steps.cpu_ns[index])
    else:
        all_waits_ns = sum(other.wait_ns + other.start_ns + other.stop_ns for other in loaders)
        all_waits_ns *= steps.steps / _all_steps(record, steps)
    host_ns = max(0.0, steps.total_ns - all_waits_ns) / steps.steps
    per_step = max(1, round(loader.batches / _all_steps(record, steps)))
    exposed_ns = min(wait_ns, _exposed_ns(metrics, steps, wait_ns * per_step) / per_step)
    step_ns = host_ns / per_step + wait_ns - exposed_ns
    making_ns = wait_ns
    if loader.workers:
        # Workers that are waited for are never idle, so their pace tells more than a few timed batches.
        paced_ns = loader.workers * (host_ns / per_step + wait_ns)
        timed = batches_of(record, loader)
        making_ns = paced_ns if timed is None or timed.step_ms * 1e6 > 0.6 * paced_ns else timed.step_ms * 1e6
    cores = loader.cores / (settings.ranks_on_cores or min(8, max(1, record.world_size)))
    threads = 1 if metrics.gpu_ms is not None else settings.torch_threads or 1
    # A step is partly Python, which runs on one core however many threads torch has.
    return _Pipeline(loader, making_ns, step_ns, (1 + min(threads, cores)) / 2, cores), exposed_ns


def _all_steps(record: Record, steps: Tree) -> int:
    """With those that are booked apart."""
    apart = [record.find(phase, "steps") for phase in ("warmup", "probed") if steps.phase == record.phase]
    return steps.steps + sum(max(0, tree.steps) for tree in apart if tree)


def _more_workers(record: Record, pipeline: _Pipeline, exposed_ns: float) -> tuple[str, float]:
    loader, workers = pipeline.loader, pipeline.best_workers()
    if workers <= loader.workers:
        return "", 0.0
    now_ns = loader.batches * pipeline.step_ns + (loader.batches - loader.passes) * exposed_ns
    ns = now_ns + loader.passes * pipeline.making_ns - pipeline.total_ns(workers)
    fix = f"Try num_workers={workers}"
    if loader.workers:
        start_ns = max(0.0, startup_ns(record, loader) - loader.passes * pipeline.making_ns)
        start_ns = min(start_ns / loader.workers, _START_NS * loader.starts) * (workers - loader.workers)
    else:
        start_ns = _START_NS * workers * loader.passes
        if start_ns > 0.01 * record.wall_ns and record.stage in ("fit", "loop"):
            fix, start_ns = f"{fix} with persistent_workers=True", 0.0
    ranks = record.settings.ranks_on_cores or 1
    if workers > pipeline.cores >= 1:
        fix += ", since they mostly wait and need no core each"
    elif workers == int(pipeline.cores):
        fix += f", for {plural(loader.cores, 'core')}" + (f" and {ranks} ranks" if ranks > 1 else "")
    return f"{fix}.", ns - start_ns


def _cheaper_batches(pipeline: _Pipeline, culprit: Culprit | None, exposed_ns: float) -> tuple[str, float]:
    """Where more workers would not help. The gain is for taking out the costliest part, or half of all."""
    loader = pipeline.loader
    cheaper = pipeline._replace(making_ns=pipeline.making_ns * (1 - (culprit.share if culprit else 0.5)))
    ns = min(exposed_ns, pipeline.period_ns(loader.workers) - cheaper.period_ns(loader.workers))
    what = f"move {short(culprit.name, 30)} out of the loader" if culprit else "halve the work of a batch"
    return f"No core is free for more workers, so {what}.", ns * loader.batches


def _of_rows(metrics: Metrics, steps: Tree, followed_ns: int) -> Iterator[Diagnosis]:
    """Where the batches come from something else than a DataLoader, or the record does not say."""
    if (
        not (index := _data_row(steps))
        or steps.steps <= _LEAST_BATCHES
        or followed_ns > steps.cpu_ns[index] / 2
    ):
        return
    row = steps.rows[index]
    wait_ns = max(0, steps.cpu_ns[index] - (row.max_ns or 0)) / (steps.steps - 1)
    if wait_ns < _LEAST_WAIT_NS or wait_ns * steps.steps < LEAST_NS:
        return
    workers = metrics.record.workers if steps.phase == metrics.record.phase else None
    ns, culprit = (
        _exposed_ns(metrics, steps, wait_ns) * _all_steps(metrics.record, steps),
        culprit_in(steps, index),
    )
    needed = math.ceil(max(1, workers or 0) * steps.step_ms / max(1.0, steps.step_ms - wait_ns / 1e6))
    yield Diagnosis(
        "data_loading",
        _title(steps, wait_ns),
        f"That is {wait_ns / 1e6 / steps.step_ms:.0%} of the step{f', and {culprit}' if culprit else ''}.",
        "Make the batches ahead of the step, as a DataLoader with workers does."
        if workers is None
        else f"Try num_workers={max(workers + 1, min(needed, _MOST_WORKERS))}, if there are cores for them.",
        Place.of(steps, index),
        gain_of(metrics.record, ns, 0.5 * ns, ns),
        (culprit and culprit.source) or users(row.source),
        SYMPTOMS,
    )
