"""Varied jobs with nothing to fix, half of them on busy cores. Counts those that get a diagnosis."""

import argparse
import multiprocessing
import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import lightning_treeprof as tp

from . import healthy_jobs, pool
from .case import Case, prepare_to_fork, run

# A busy machine is a true cause, and the only one that these jobs may be told of.
_ALLOWED = "cpu_contention"


def _disturb(seed: int) -> None:
    """Another user's process: always busy, or in bursts."""
    draw = random.Random(seed)
    burst_s, rest_s = draw.choice([(1, 0), (1, 0), (0.02, 0.03), (0.3, 0.5), (1.5, 2)])
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(rest_s * draw.uniform(0.3, 1.7))
        end = time.monotonic() + burst_s * draw.uniform(0.3, 1.7)
        while time.monotonic() < end:
            pass


def _run(case: Case, seed: int, is_loaded: bool, keep: Path) -> None:
    context = multiprocessing.get_context("fork")
    count = len(os.sched_getaffinity(0)) * is_loaded
    others = [context.Process(target=_disturb, args=(seed + number,)) for number in range(count)]
    for process in others:
        process.start()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            run(case, {}, Path(scratch) / "run")
            shutil.copytree(Path(scratch) / "run/reports", keep / case.name)
    finally:
        for process in others:
            process.kill()
            process.join()


def _tasks(seeds: range, keep: Path) -> Iterator[pool.Task]:
    for seed in seeds:
        plan, is_loaded = healthy_jobs.plan(seed), seed % 2 == 1
        name = f"{seed}-{plan.model}-{'loaded' if is_loaded else 'quiet'}"
        case = Case(name, (), lambda _, plan=plan: healthy_jobs.make(plan), cores=1 + plan.workers)
        yield pool.Task(name, partial(_run, case, seed, is_loaded, keep), case.cores)


def judge(folder: Path) -> None:
    """A run counts as wrong if any of its epochs is, the first too."""
    runs = {path.name: tp.load(path) for path in sorted(folder.iterdir())}
    wrong, contended = set(), set()
    for name, reports in runs.items():
        for report in reports:
            for one in report.diagnoses:
                (contended if one["cause"] == _ALLOWED else wrong).add(name)
                if one["cause"] != _ALLOWED or name.endswith("quiet"):
                    where = f"{name}, epoch {report.epoch} of {report.wall_s:.1f} s"
                    print(f"{where}: {one['cause']} {one['gain_pct'] or 0:.0f}%: {one['evidence']}")
    for kind in ("quiet", "loaded"):
        names = {name for name in runs if name.endswith(kind)}
        print(f"{len(names)} {kind} runs: {len(names & contended)} with {_ALLOWED},", end=" ")
        print(f"{len(names & wrong)} with another diagnosis")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.causes.healthy", description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help="0 judges the reports in --keep again")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first job")
    parser.add_argument("--cores", type=pool.core_list, default=sorted(os.sched_getaffinity(0)))
    parser.add_argument("--keep", type=Path, help="a folder for the reports")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        keep = Path(options.keep or scratch).resolve()
        if options.runs:
            prepare_to_fork()
        tasks = _tasks(range(options.first, options.first + options.runs), keep)
        for name, failure in pool.results(tasks, options.cores):
            if failure:
                print(f"{name}: FAILED\n{failure['error']}", flush=True)
        judge(keep)


if __name__ == "__main__":
    main()
