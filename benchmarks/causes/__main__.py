"""Runs the `CASES` of every file in `jobs`, and puts each predicted gain beside the measured one."""

import argparse
import importlib
import json
import os
import pkgutil
import traceback
from fnmatch import fnmatch
from pathlib import Path

# The jobs are forked from here, so asking whether there is a GPU must not open it.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", TREEPROF_STRICT="1")

import torch

from . import jobs
from .case import Case, measure


def all_cases() -> list[Case]:
    names = (f"{jobs.__name__}.{found.name}" for found in pkgutil.iter_modules(jobs.__path__))
    return [case for name in names for case in importlib.import_module(name).CASES]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.causes", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="of cases, with wildcards")
    parser.add_argument("--keep", type=Path, help="a new folder for the reports")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results.json"))
    options = parser.parse_args()
    results = {}
    for case in all_cases():
        if (
            any(fnmatch(case.name, name) for name in options.names)
            and case.on_gpu <= torch.cuda.device_count()
        ):
            try:
                result = results[case.name] = measure(case, options.keep)
            except Exception:
                traceback.print_exc()
                continue
            print(case.name, json.dumps({key: result[key] for key in result if key != "details"}), flush=True)
            options.output.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
