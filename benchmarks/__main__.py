"""Runs each measurement in a process of its own, prints the figures, and saves them as JSON."""

import argparse
import json
import multiprocessing
import platform
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from . import worker

SUITES = ("overhead", "accuracy", "parts", "reading")


def _cases(options: argparse.Namespace) -> list[tuple[str, tuple[Any, ...]]]:
    import torch

    from . import overhead, parts, reading, workloads

    on_gpu = workloads.GPU_WORKLOADS if torch.cuda.device_count() else ()
    names = options.workloads or (*on_gpu, *workloads.CPU_WORKLOADS)
    peers = options.peers or overhead.available_peers()
    cases = {
        "overhead": [
            (name, peer, options.rounds, options.scale, options.max_seconds)
            for name in names
            for peer in peers
        ],
        "accuracy": [(name,) for name in names if name in on_gpu and "compiled" not in name],
        "parts": [(name,) for name in parts.PARTS if name in (options.only or [name])],
        "reading": [(name,) for name in reading.PARTS if name in (options.only or [name])],
    }
    return [(suite, arguments) for suite in options.suites for arguments in cases[suite]]


def _brief(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _brief(item) for key, item in value.items() if key != "details"}
    if isinstance(value, list):
        return [_brief(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument(
        "--workloads", nargs="+", help="for overhead and accuracy; by default, all that can run"
    )
    parser.add_argument("--peers", nargs="+", help="for overhead; by default, all that are installed")
    parser.add_argument("--only", nargs="+", help="names within parts and reading")
    parser.add_argument("--rounds", type=int, default=3, help="repeats of each overhead comparison")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the lengths of the overhead runs")
    parser.add_argument("--max-seconds", type=float, default=3600, help="ends an overhead comparison early")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results.json"))
    options = parser.parse_args()

    import torch

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.workloads"])
    results: dict[str, Any] = {"python": platform.python_version(), "torch": torch.__version__}
    failed = False
    for suite, arguments in _cases(options):
        name = "/".join([suite, *map(str, arguments[:2])])
        try:
            with ProcessPoolExecutor(1, context) as pool:
                results[name] = pool.submit(worker.call, suite, arguments).result()
        except Exception:
            traceback.print_exc()
            failed = True
            continue
        print(name, json.dumps(_brief(results[name])), flush=True)
        options.output.write_text(json.dumps(results))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
