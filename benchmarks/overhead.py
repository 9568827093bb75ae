"""The slowdown of whole fits: a profiler's runs between runs without one, in one process."""

import importlib.util
import itertools
import statistics
import tempfile
from typing import Any

from lightning.pytorch import profilers

import lightning_treeprof as tp

from . import workloads

# (steps an epoch, epochs) with the profiler, and without it on either side.
_PLANS = {"treeprof": ((500, 4), (500, 1)), "treeprof-short": ((50, 10), (50, 5))}
_PEER_PLAN = ((150, 1), (100, 1))
_AFTERMATH = 3


def available_peers() -> list[str]:
    return [
        *_PLANS,
        "simple",
        "advanced",
        "pytorch",
        *["traceml"] * bool(importlib.util.find_spec("traceml_ai")),
    ]


def _arguments(peer: str, folder: str) -> dict[str, Any]:
    if peer in _PLANS:
        return {"profiler": tp.TreeProfiler()}
    if peer == "traceml":
        from traceml_ai.integrations import lightning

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


def measure(name: str, peer: str, rounds: int, scale: float) -> dict[str, Any]:
    job = workloads.make(name)
    stretch = scale * (10 if name == "empty" else 1)
    with_it, without = (
        (steps, max(1, round(epochs * stretch))) for steps, epochs in _PLANS.get(peer, _PEER_PLAN)
    )
    workloads.fit(job, 30)
    plain, profiled = [workloads.fit(job, *without)], []
    # These two leave the process changed, so all their plain runs come first.
    lingers = peer in ("pytorch", "traceml")
    plain += [workloads.fit(job, *without) for _ in range(rounds * lingers)]
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            profiled.append(workloads.fit(job, *with_it, **_arguments(peer, folder)))
        plain += [] if lingers else [workloads.fit(job, *without)]
    pairs = [(before.step_ms, after.step_ms) for before, after in itertools.pairwise(plain)]
    slowdowns = [
        100 * (run.step_ms / statistics.mean(pair) - 1) for run, pair in zip(profiled, pairs, strict=True)
    ]
    result = {
        "step_ms": statistics.median(run.step_ms for run in plain),
        "steps": len(profiled[0].starts),
        "slowdown_pct": statistics.median(slowdowns),
        "each_pct": slowdowns,
        "control_pct": [100 * (after / before - 1) for before, after in pairs],
    }
    if peer in _PLANS:
        reports = [report for run in profiled for report in run.reports]
        result["stated_pct"] = sum(r.overhead_pct * r.wall_s for r in reports) / sum(
            r.wall_s for r in reports
        )
        result |= _around_samples(profiled)
        result["epoch_end_ms"] = [_boundary_ms(runs, with_it[0]) for runs in (plain, profiled)]
        result["details"] = {
            "text": str(reports[-1]),
            "times": _step_times(profiled[-1]),
            "sampled": profiled[-1].sampled,
        }
    return result
