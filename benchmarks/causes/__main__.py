"""Runs the `CASES` of every file in `jobs`, and puts each predicted gain beside the measured one."""

import argparse
import importlib
import json
import pkgutil
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch

from . import jobs, pool, summary
from .case import Case, measure, prepare_to_fork


def all_cases() -> list[Case]:
    names = (f"{jobs.__name__}.{found.name}" for found in pkgutil.iter_modules(jobs.__path__))
    return [case for name in names for case in importlib.import_module(name).CASES]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.causes", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="of cases, with wildcards")
    add("--only", choices=("cpu", "gpu"), help="by default, all that this machine can run")
    add("--cores", type=pool.core_list, help="such as 0-7: run cases side by side, on cores of their own")
    add("--rounds", type=int, default=1, help="of twins and job in turn; more even out a noisy machine")
    add("--traceml", action="store_true", help="run each job under TraceML too")
    add("--keep", type=Path, help="a new folder for the reports")
    add("--output", type=Path, default=Path("benchmark-results.json"))
    add("--summarize", type=Path, nargs="+", metavar="OUTPUT", help="of earlier runs; runs nothing")
    return parser.parse_args()


def main() -> None:
    options = _options()
    results = {}
    for path in options.summarize or ():
        results |= json.loads(path.read_text())
    if not options.summarize:
        tasks = [
            pool.Task(
                case.name,
                partial(measure, case, options.keep, options.traceml, options.rounds),
                case.cores,
                case.on_gpu,
            )
            for case in all_cases()
            if any(fnmatch(case.name, name) for name in options.names)
            if case.on_gpu <= torch.cuda.device_count()
            if options.only in (None, "gpu" if case.on_gpu else "cpu")
        ]
        prepare_to_fork()
        for name, results[name] in pool.results(tasks, options.cores):
            print(*summary.case_lines(name, results[name]), sep="\n", flush=True)
            options.output.write_text(json.dumps(results))
    print("", *summary.summary_lines(results), "", *summary.traceml_lines(results), sep="\n")


if __name__ == "__main__":
    main()
