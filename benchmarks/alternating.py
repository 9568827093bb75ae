"""A check on the lockstep method: whole fits, one after another, with and without the profiler.

Nothing is taken out or put back in mid-fit, but the machine drifts from one fit to the next. So the fits
are short and many, in random order, and each is compared with the plain fit of its round.
"""

import gc
import random
import statistics
import time
from typing import Any

import torch

import lightning_treeprof as tp

from . import workloads

_STEPS, _SETTLING_STEPS = 14, 4
_NEVER = 10**9


def measure(name: str, seconds: float) -> dict[str, Any]:
    """The slowdown of the median ordinary step. Samples and writing are not in it."""
    job = workloads.make(name)
    if not job.batch.is_cuda:
        torch.set_num_threads(1)
    workloads.fit(job, 10)
    gc.collect()
    gc.freeze()
    step_ms: dict[str, list[float]] = {"plain": [], "profiled": []}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for kind in random.sample(list(step_ms), 2):
            profiler = tp.TreeProfiler(every_n_steps=_NEVER) if kind == "profiled" else None
            run = workloads.fit(job, _STEPS, profiler=profiler)
            step_ms[kind].append(statistics.median(run.step_times[_SETTLING_STEPS:]))
    slowdowns = [100 * (profiled / plain - 1) for plain, profiled in zip(*step_ms.values(), strict=True)]
    return {
        "step_ms": statistics.median(step_ms["plain"]),
        "rounds": len(slowdowns),
        "slowdown_pct": statistics.median(slowdowns),
        "standard_error_pct": workloads.error_of_median(slowdowns),
        "details": step_ms,
    }
