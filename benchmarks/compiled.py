"""Module times inside a compiled model against kernel records, and the cost of a sample, on a GPU.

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
from bisect import bisect_right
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


def _reference(job: workloads.Job) -> tuple[Counter[_Key], float]:
    """Kernel ms a step: by module, and in all."""
    window = kernels.Window(3, 3 + _STEPS)
    with origins.around_launches(lambda o: record_function(f"{_SCOPE}{o.owner or 'net'} {o.direction}")):
        workloads.fit(job, 4 + _STEPS, callbacks=[window])
    # torch's own tables leave out the kernels that Triton launches, so they are linked here.
    events = window.profile.profiler.kineto_results.events()
    on_host = sorted((e for e in events if e.device_type().name == "CPU"), key=lambda e: e.start_ns())
    scopes = [event for event in on_host if event.name().startswith(_SCOPE)]
    starts = [scope.start_ns() for scope in scopes]
    launched = {
        event.correlation_id(): event.start_ns() for event in on_host if event.name().startswith("cu")
    }
    times: Counter[_Key] = Counter()
    total = 0.0
    for kernel in (e for e in events if e.device_type().name == "CUDA" and not e.is_user_annotation()):
        total += (ms := kernel.duration_ns() / 1e6 / _STEPS)
        time = launched.get(kernel.correlation_id(), 0)
        scope = scopes[bisect_right(starts, time) - 1]
        if scope.start_ns() <= time <= scope.end_ns():
            times[tuple(scope.name().removeprefix(_SCOPE).split())] += ms
    return times, total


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
        cost = accuracy.sample_cost_ms(job)
        # Last, since torch's profiler slows the steps that follow it.
        truth, step_ms = _reference(job)

    rows = accuracy.sampled_rows(report)
    ours: Counter[_Key] = Counter()
    for row in (row for row in rows if row["module"]):
        ours[row["module"], row["direction"]] += row["self_cuda_ms"] or 0
    measured, true = _with_descendants(ours), _with_descendants(truth)
    errors = sorted(100 * abs(measured[key] / ms - 1) for key, ms in true.items() if ms > 0.005 * step_ms)
    own_errors = [100 * abs(ours[key] / ms - 1) for key, ms in truth.items() if ms > 0.001 * step_ms]
    whole = rows[0]["cuda_ms"]
    optimizer = sum(row["cuda_ms"] or 0 for row in rows if row["kind"] == "optimizer")
    return {
        "module_rows": sum(bool(row["module"]) for row in rows),
        "compared_rows": len(errors),
        "median_error_pct": statistics.median(errors),
        "p90_error_pct": errors[int(0.9 * len(errors))],
        "median_self_error_pct": statistics.median(own_errors),
        "with_module_pct": 100 * ours.total() / (whole - optimizer),
        "below_the_model_pct": 100
        * sum(ms for key, ms in ours.items() if key[0] != "net")
        / (whole - optimizer),
        "optimizer_pct_of_step": 100 * optimizer / whole,
        "kernel_ms": step_ms,
        "busy_ms": whole,
        "sample_cost_ms": cost,
        "details": {
            "rows": [(*key, truth[key], ours[key]) for key in {**truth, **ours}],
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
    parser.add_argument("--workloads", nargs="+", default=["gpt2", "resnet50"])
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
