"""The costs that a run's overhead is made of, and how they grow, on the CPU."""

import functools
import gc
import itertools
import random
import statistics
import time
import timeit
import tracemalloc
from contextlib import nullcontext
from typing import Any

import lightning as L
import torch
from lightning.pytorch.profilers import SimpleProfiler
from torch import Tensor, nn

import lightning_treeprof as tp
from lightning_treeprof._run.run import Run

from . import lockstep, workloads


def region() -> dict[str, float]:
    """Multiples of `with nullcontext()`: the best of many alternating rounds."""
    names = {"nullcontext": nullcontext, "tp": tp}

    def ratio() -> tuple[float, float]:
        statements = ["with nullcontext(): pass", "with tp.region('mask'): pass"]
        rounds = [[timeit.timeit(s, number=5_000, globals=names) for s in statements] for _ in range(100)]
        base, ours = map(min, zip(*rounds, strict=True))
        return ours / base, base / 5_000 * 1e9

    idle, base_ns = ratio()
    with tp.profile(every_n_steps=1_000) as prof:
        sampled, _ = ratio()
        for _ in range(5):
            prof.step()
        running, _ = ratio()
    return {"idle": idle, "running": running, "in_a_sampled_step": sampled, "nullcontext_ns": base_ns}


def unsampled_step() -> dict[str, Any]:
    """Microseconds added to an empty step, with no callbacks and with three, as a default Trainer has."""
    return {f"{count}_callbacks": _added_to_a_step(count) for count in (0, 3)}


def _added_to_a_step(callbacks: int) -> dict[str, Any]:
    job, unsampled = workloads.make("empty"), tp.TreeProfiler(every_n_steps=10**9)
    profilers = {"none": None, "control": None, "treeprof": unsampled, "simple": SimpleProfiler()}
    # Turns are long, since putting the patches back after each empties Python's method caches.
    runners = {name: lockstep.Runner(job, 20_001, 1, 100, profiler) for name, profiler in profilers.items()}
    for runner in runners.values():
        # The runner ends its turns from the model's hook, so that it is not a callback itself.
        # Under the name of Lightning's empty hook, that gets no row.
        runner.callbacks = [L.Callback() for _ in range(callbacks)]
        runner.job.on_train_batch_end = functools.wraps(runner.job.on_train_batch_end)(
            functools.partial(runner.on_train_batch_end)
        )
    while running := [runner for runner in runners.values() if not runner.result]:
        for runner in random.sample(running, len(running)):
            runner.take_turns()
    # Means over 500 steps, since the profiler adds that many up at once.
    means = {
        name: [1e6 * (end - start) / 500 for start, end in itertools.pairwise(runner.result.starts[::500])]
        for name, runner in runners.items()
    }
    base = means.pop("none")
    added = {name: [a - b for a, b in zip(times, base, strict=True)] for name, times in means.items()}
    quartiles = {f"{name}_quartiles_us": statistics.quantiles(us) for name, us in added.items()}
    return {"step_us": statistics.median(base), **quartiles}


def many_modules(count: int) -> workloads.Job:
    blocks = [nn.Sequential(*(nn.Linear(4, 4) for _ in range(9))) for _ in range(count // 10)]
    return workloads.Job(nn.Sequential(*blocks), lambda net, x: net(x).sum(), torch.ones(2, 4))


def writing() -> dict[str, float]:
    """Closing an epoch of a 500-module model: both files and TensorBoard."""
    close, times = Run.epoch, []

    def timed(run: Run, **options: bool) -> Any:
        start = time.perf_counter()
        record = close(run, **options)
        times.append(1000 * (time.perf_counter() - start))
        return record

    Run.epoch = timed
    workloads.fit(many_modules(500), 4, 30, tp.TreeProfiler(every_n_steps=2))
    return {"median_ms": statistics.median(times), "first_ms": times[0], "p90_ms": sorted(times)[27]}


def _own_ms(report: tp.Report) -> float:
    rows = (row for row in report.rows() if (row["kind"], row["tree"]) == ("profiler", "steps"))
    return sum(row["cpu_ms"] * row["steps"] for row in rows)


def scaling() -> dict[str, float]:
    """The profiler's own microseconds per module, for a sampled step and for writing the epoch."""
    result = {}
    for count in (1_000, 3_000, 10_000):
        job = many_modules(count)
        gc.freeze()
        short, long = (workloads.fit(job, n, 4, tp.TreeProfiler(every_n_steps=1)).reports[2:] for n in (1, 3))
        one, three = (min(map(_own_ms, reports)) for reports in (short, long))
        result[f"sample_us_at_{count}"] = 1000 * (three - one) / 2 / count
        result[f"writing_us_at_{count}"] = 1000 * (one - (three - one) / 2) / count
    return result


def memory() -> dict[str, float]:
    """Python's allocations from step 10,000 to 100,000, with a new region name on every step."""
    sizes = []

    class Meter(L.Callback):
        def on_train_batch_end(self, trainer: L.Trainer, job: workloads.Job, *_: Any) -> None:
            del job.starts[1:]
            job.sampled.clear()
            with tp.region(f"request {trainer.global_step}"):
                pass
            if trainer.global_step in (10_000, 100_000):
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])

    job = workloads.make("empty")
    tracemalloc.start()
    workloads.fit(job, 10_000, 10, tp.TreeProfiler(every_n_steps=50), [Meter()])
    return {"growth_mb": (sizes[1] - sizes[0]) / 1e6}


class Delay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward_ms: float, backward_ms: float) -> Tensor:
        ctx.ms = backward_ms
        busy_wait(forward_ms)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        busy_wait(ctx.ms)
        return grad, None, None


def busy_wait(ms: float) -> None:
    """Unlike a sleep, it does not overshoot."""
    end = time.perf_counter() + ms / 1000
    while time.perf_counter() < end:
        pass


class Delayed(nn.Module):
    def __init__(self, forward_ms: float, backward_ms: float) -> None:
        super().__init__()
        self.times = forward_ms, backward_ms

    def forward(self, x: Tensor) -> Tensor:
        return Delay.apply(x, *self.times)


def planted() -> dict[str, Any]:
    """Percent error of each planted delay: raw, and less what the same row reads with no delay."""
    delays = (0, 1, 5, 20)
    net = nn.Sequential(nn.Linear(4, 4), Delayed(0, 0), *(Delayed(ms, ms) for ms in delays))
    job = workloads.Job(net, lambda net, x: net(x).sum(), torch.ones(2, 4))
    times = []

    class Stopwatch(L.Callback):
        def on_train_end(self, *_: Any) -> None:
            times.append(time.perf_counter())

    job.prepare_data = lambda: times.append(time.perf_counter())  # The first hook of a run.
    run = workloads.fit(job, 60, 1, tp.TreeProfiler(every_n_steps=2), [Stopwatch()])
    wall_s = times[1] - times[0]
    rows = {
        (r["module"], r["direction"]): r["cpu_ms"] for r in run.reports[0].rows() if r["phase"] == "train"
    }
    result: dict[str, Any] = {"wall_error_pct": 100 * (run.reports[0].wall_s / wall_s - 1)}
    for direction in ("forward", "backward"):
        base, *times = (rows[f"net.{index}", direction] for index in range(2, 2 + len(delays)))
        result[f"{direction}_pct"] = [
            100 * ((ms - base) / true - 1) for ms, true in zip(times, delays[1:], strict=True)
        ]
        result[f"{direction}_raw_pct"] = [
            100 * (ms / true - 1) for ms, true in zip(times, delays[1:], strict=True)
        ]
    return result


PARTS = {part.__name__: part for part in (region, unsampled_step, writing, scaling, memory, planted)}


def measure(name: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    return PARTS[name]()
