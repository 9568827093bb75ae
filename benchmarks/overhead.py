"""The slowdown of whole fits: one with a profiler against two without, in one process."""

import functools
import gc
import importlib.util
import itertools
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from typing import Any

import torch
from lightning.pytorch import profilers

import lightning_treeprof as tp

from . import lockstep, workloads

# Steps an epoch, and epochs.
_PLANS = {"treeprof": (500, 4), "treeprof-short": (50, 40)}
_PEER_PLAN = (160, 1)
# These act on every thread or leave the process changed, so their plain runs all come first.
_LINGERING = ("advanced", "pytorch", "traceml")
_AFTERMATH = 3


def available_peers() -> list[str]:
    return [
        "none",
        *_PLANS,
        "simple",
        "advanced",
        "pytorch",
        *["traceml"] * bool(importlib.util.find_spec("traceml_ai")),
    ]


_AGGREGATOR = """
import sys, tempfile
from traceml_ai.runtime import lifecycle, settings
with tempfile.TemporaryDirectory() as folder:
    transport = settings.AggregatorTransportSettings(port=0)
    options = settings.TraceMLSettings(logs_dir=folder, mode="summary", aggregator=transport)
    print(lifecycle.start_aggregator(options).endpoint.port, flush=True)
    sys.stdin.read()
"""


@functools.cache
def _start_traceml_aggregator() -> subprocess.Popen:
    """TraceML sends to a second process on this machine, as under `traceml run`. It ends when we do."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    aggregator = subprocess.Popen([sys.executable, "-c", _AGGREGATOR], text=True, **pipes)
    port = next(line.strip() for line in aggregator.stdout if line.strip().isdigit())
    os.environ.update(TRACEML_AGGREGATOR_PORT=port, TRACEML_LOGS_DIR=tempfile.mkdtemp())
    return aggregator


def _arguments(peer: str, folder: str) -> dict[str, Any]:
    if peer == "none":
        return {}
    if peer in _PLANS:
        return {"profiler": tp.TreeProfiler()}
    if peer == "traceml":
        from traceml_ai.integrations import lightning

        _start_traceml_aggregator()
        lightning.init()
        return {"callbacks": [lightning.TraceMLCallback()]}
    kinds = {
        "simple": profilers.SimpleProfiler,
        "advanced": profilers.AdvancedProfiler,
        "pytorch": profilers.PyTorchProfiler,
    }
    return {"profiler": kinds[peer](folder, "profile")}


def _step_times(run: workloads.Fit) -> list[float]:
    return [1000 * (end - start) for start, end in itertools.pairwise(run.starts)]


def _boundary_ms(runs: list[workloads.Fit], steps: int) -> float | None:
    """What the end of an epoch adds to its last step."""
    extras = []
    for times in map(_step_times, runs):
        extras += [ms - statistics.median(times) for ms in times[steps - 1 :: steps]]
    return statistics.median(extras) if extras else None


def _around_samples(runs: list[workloads.Fit]) -> dict[str, float]:
    """Each sample's cost, and the steps after it, against the ordinary steps nearby."""
    extra_ms, after = 0.0, []
    for run in runs:
        times = _step_times(run)
        touched = {i + offset for i in run.sampled for offset in range(-1, _AFTERMATH + 1)}
        for index in sorted(touched & set(range(2, len(times)))):
            nearby = [
                times[i] for i in range(max(2, index - 20), min(len(times), index + 20)) if i not in touched
            ]
            usual = statistics.median(nearby or times)
            if index in run.sampled or index + 1 in run.sampled:
                extra_ms += times[index] - usual
            else:
                after.append(100 * (times[index] / usual - 1))
    total_ms = 1000 * sum(run.seconds for run in runs)
    return {
        "sampled_steps": sum(len(run.sampled) for run in runs) / len(runs),
        "samples_pct": 100 * extra_ms / total_ms,
        "after_sample_pct": statistics.median(after),
    }


def _quarters(runs: list[workloads.Fit]) -> list[float]:
    """The mean step of each quarter of the runs."""
    times = [_step_times(run) for run in runs]
    return [
        statistics.mean(ms for t in times for ms in t[len(t) * q // 4 : len(t) * (q + 1) // 4])
        for q in range(4)
    ]


def _added_us(profiled: list[workloads.Fit], plain: list[workloads.Fit]) -> dict[str, float]:
    """What the median step gains in each part. A profiler's idle cost lies between the model's parts."""

    def medians(runs: list[workloads.Fit]) -> list[float]:
        steps = [
            [*inner, ms / 1000 - sum(inner)]
            for run in runs
            for ms, inner in zip(_step_times(run), run.inner, strict=False)
        ]
        return [1e6 * statistics.median(column) for column in zip(*steps, strict=True)]

    added = map(operator.sub, medians(profiled), medians(plain))
    return dict(zip(("forward", "backward", "optimizer", "between"), added, strict=False))


def _percent_over(ms: float, base_ms: float) -> float:
    return 100 * (ms / base_ms - 1)


def measure(name: str, peer: str, rounds: int, scale: float, seconds: float) -> dict[str, Any]:
    job = workloads.make(name)
    if not job.batch.is_cuda:
        torch.set_num_threads(1)
    steps, epochs = _PLANS.get("treeprof" if peer == "none" else peer, _PEER_PLAN)
    epochs = max(1, round(epochs * scale * (10 if name == "empty" else 1)))
    workloads.fit(job, 10)
    gc.collect()
    gc.freeze()  # A full collection of all that was imported would land in one run, as 1% or more of it.
    with tempfile.TemporaryDirectory() as folder:
        arguments = functools.partial(_arguments, peer, folder)
        if peer in _LINGERING:
            plain = [[workloads.fit(job, steps // 2, epochs) for _ in range(2)] for _ in range(rounds)]
            profiled = [workloads.fit(job, steps, epochs, **arguments()) for _ in range(rounds)]
        else:
            # The large models' steps vary little, so their plain runs can be shorter.
            turns = 1 if name.startswith(("small", "empty")) or peer not in _PLANS else 3
            races = [lockstep.race(job, steps, epochs, arguments, turns, seconds) for _ in range(rounds)]
            profiled, plain = ([race[side] for race in races] for side in (0, 1))
    bases = [statistics.mean(run.step_ms for run in pair) for pair in plain]
    slowdowns = [_percent_over(run.step_ms, base) for run, base in zip(profiled, bases, strict=True)]
    result = {
        "step_ms": statistics.median(bases),
        "steps": len(profiled[0].starts),
        "slowdown_pct": statistics.median(slowdowns),
        "rounds_pct": slowdowns,
        "quarters_pct": list(map(_percent_over, _quarters(profiled[-1:]), _quarters(plain[-1]))),
        "added_us": _added_us(profiled, [run for pair in plain for run in pair]),
        "control_pct": [_percent_over(second.step_ms, first.step_ms) for first, second in plain],
    }
    if peer in _PLANS:
        reports = [report for run in profiled for report in run.reports]
        result["stated_pct"] = sum(r.overhead_pct * r.wall_s for r in reports) / sum(
            r.wall_s for r in reports
        )
        result |= _around_samples(profiled)
        result["epoch_end_ms"] = [_boundary_ms(runs, steps) for runs in (plain[-1], profiled)]
        result["details"] = {
            "text": str(reports[-1]),
            "times": _step_times(profiled[-1]),
            "sampled": profiled[-1].sampled,
        }
    return result
