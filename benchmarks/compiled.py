"""Module times inside a compiled model against kernel records, and the cost of a sample.

Run it as `python -m benchmarks.compiled`. The models compile at once, and take turns on the device.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.profiler import record_function

import lightning_treeprof as tp

from . import accuracy, kernels, origins, workloads

_SCOPE = "origin "
_STEPS = 4

_Key = tuple[str, str]  # a module and a direction


def _reference(job: workloads.Job) -> tuple[Counter[_Key], float, float]:
    """Kernel ms a step: by module, in all, and in the optimizer. On a CPU they are the host's times."""
    window = kernels.Window(3, 3 + _STEPS)
    with origins.around_launches(lambda o: record_function(f"{_SCOPE}{o.owner or 'net'} {o.direction}")):
        workloads.fit(job, 4 + _STEPS, callbacks=[window])
    times: Counter[_Key] = Counter()
    total = optimizer = 0.0
    for event in (event for event in window.profile.events() if event.device_type.name == "CPU"):
        if job.batch.is_cuda:
            us = sum(kernel.duration for kernel in event.kernels if kernel.name != event.name)
        else:
            us = event.self_cpu_time_total
        total += (ms := us / 1000 / _STEPS)
        optimizer += ms * ("fused_adam" in event.name or "foreach" in event.name)
        while event is not None and not event.name.startswith(_SCOPE):
            event = event.cpu_parent
        if event is not None:
            times[tuple(event.name.removeprefix(_SCOPE).split())] += ms
    return times, total, optimizer


def _with_descendants(own: Counter[_Key]) -> Counter[_Key]:
    totals: Counter[_Key] = Counter()
    for (module, direction), ms in own.items():
        parts = module.split(".")
        totals.update({(".".join(parts[:n]), direction): ms for n in range(1, len(parts) + 1)})
    return totals


def measure(name: str, compiled: Any, turn: Any) -> dict[str, Any]:
    job = workloads.make(name)
    with origins.noting(job.net, "net"):
        job.net = torch.compile(job.net)
        workloads.fit(job, 3)
    with contextlib.suppress(threading.BrokenBarrierError):
        compiled.wait()
    with turn:
        workloads.fit(job, 10)
        report = workloads.fit(job, 40, profiler=tp.TreeProfiler()).reports[0]
        cost = accuracy.sample_cost_ms(job) if job.batch.is_cuda else None
        # Last, since torch's profiler slows the steps that follow it.
        truth, step_ms, optimizer_ms = _reference(job)

    rows = accuracy.sampled_rows(report)
    ours: Counter[_Key] = Counter()
    for row in (row for row in rows if row["module"]):
        ours[row["module"], row["direction"]] += (
            row["self_cuda_ms" if job.batch.is_cuda else "self_cpu_ms"] or 0
        )
    measured, true = _with_descendants(ours), _with_descendants(truth)
    errors = sorted(100 * abs(measured[key] / ms - 1) for key, ms in true.items() if ms > 0.005 * step_ms)
    whole = rows[0]["cuda_ms" if job.batch.is_cuda else "cpu_ms"]
    return {
        "module_rows": sum(bool(row["module"]) for row in rows),
        "compared_rows": len(errors),
        "median_error_pct": statistics.median(errors),
        "p90_error_pct": errors[int(0.9 * len(errors))],
        "in_another_row_pct": 100 * (truth - ours).total() / truth.total(),
        "step_with_module_pct": 100 * ours.total() / whole,
        "step_below_the_model_pct": 100 * sum(ms for key, ms in ours.items() if key[0] != "net") / whole,
        "step_in_optimizer_pct": 100 * optimizer_ms / step_ms,
        "kernel_ms": step_ms,
        "busy_ms": whole,
        "sample_cost_ms": cost,
        "details": {
            "rows": [(*key, truth[key], ours[key]) for key in truth | ours],
            "text": str(report),
        },
    }


def _work(name: str, compiled: Any, turn: Any, output: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TREEPROF_STRICT="1")
        try:
            result = measure(name, compiled, turn)
        finally:
            compiled.abort()  # After a failure, the others must not wait.
    (output / f"compiled-{name}.json").write_text(json.dumps(result))
    del result["details"]
    print(name, json.dumps(result, indent=1), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled", description=__doc__)
    names = ["gpt2", "resnet50"] if torch.cuda.device_count() else ["small-cpu"]
    parser.add_argument("--workloads", nargs="+", default=names)
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for each model's JSON file")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(options.workloads)), context.Lock(), options.output
    workers = [context.Process(target=_work, args=(name, *shared)) for name in options.workloads]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return int(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    sys.exit(main())
