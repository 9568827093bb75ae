"""Dataloader workers: planted times against the worker tree, and what timing them costs.

Run `python -m benchmarks.workers`. Costs are CPU times, so that other work on the machine matters less.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_treeprof as tp

_BATCH, _WORKERS = 16, 2


class Compose:
    def __init__(self, transforms: list[Callable[[Any], Any]]) -> None:
        self.transforms = transforms

    def __call__(self, x: Any) -> Any:
        for transform in self.transforms:
            x = transform(x)
        return x


# Each planted piece times itself, and the sample carries the times home.


def _count(n: int) -> int:
    total = 0
    for i in range(n):
        total += i * i
    return total


class PurePython:
    def __call__(self, times: dict[str, float]) -> dict[str, float]:
        start = time.perf_counter()
        _count(10_000)
        return {**times, "PurePython": time.perf_counter() - start}


class Product(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.matrix = torch.rand(256, 256)

    def forward(self, times: dict[str, float]) -> dict[str, float]:
        start = time.perf_counter()
        self.matrix @ self.matrix
        return {**times, "Product": time.perf_counter() - start}


def sleeps(times: dict[str, float]) -> dict[str, float]:
    start = time.perf_counter()
    time.sleep(0.001)
    return {**times, "sleeps": time.perf_counter() - start}


def decode() -> float:
    start = time.perf_counter()
    _count(20_000)
    return time.perf_counter() - start


def read() -> float:
    start = time.perf_counter()
    time.sleep(0.002)
    return time.perf_counter() - start


class Planted(Dataset[Any]):
    def __init__(self, batches: int) -> None:
        self.batches = batches
        self.transform = Compose([PurePython(), Product(), sleeps])

    def __len__(self) -> int:
        return self.batches * _BATCH

    def __getitem__(self, index: int) -> Any:
        return self.transform({"_count": decode(), "read": read()})


def accuracy(batches: int) -> dict[str, Any]:
    """Each piece's error in percent, against its own mean over all batches."""
    true: dict[str, list[float]] = {}
    with tp.profile() as profile:
        for batch in DataLoader(Planted(batches), _BATCH, num_workers=_WORKERS):
            for name, seconds in batch.items():
                true.setdefault(name, []).append(1000 * seconds.sum().item())
            profile.step()
    rows = [row for row in profile.report.rows() if row["tree"] == "worker"]
    found = {
        row["path"][-1]: row["cpu_ms"] for row in rows if len(row["path"]) == 3 or row["kind"] == "module"
    }
    errors = {name: 100 * (found.get(name, 0) / statistics.mean(ms) - 1) for name, ms in true.items()}
    return {"timed_batches": rows[0]["steps"], "error_pct": errors}


class Scale(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * 1.01


class Work(Dataset[Any]):
    def __init__(self, batches: int, size: int) -> None:
        self.batches = batches
        self.item = torch.rand(size)
        self.transform = Compose([Scale(), torch.sin, Scale(), torch.cos, Scale(), torch.sum])

    def __len__(self) -> int:
        return self.batches * _BATCH

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.item)


def _collate(samples: list[torch.Tensor]) -> tuple[int, float, bool]:
    """The worker, its CPU time so far, and whether this batch is being timed."""
    info = torch.utils.data.get_worker_info()
    assert info is not None
    return info.id, time.process_time(), hasattr(Compose.__call__, "__wrapped__")


def slowdown(batches: int, size: int, context: str) -> dict[str, float]:
    """What the timed batches add, against the other batches of the same run.

    Those run none of the profiler's code. Comparing two runs instead would drown 1% in noise.
    """
    loader = DataLoader(
        Work(batches, size),
        _BATCH,
        num_workers=_WORKERS,
        collate_fn=_collate,
        multiprocessing_context=context,
    )
    stamps: list[list[tuple[float, bool]]] = [[] for _ in range(_WORKERS)]
    with tp.profile() as profile:
        for worker, seconds, is_timed in loader:
            stamps[worker].append((seconds, is_timed))
            profile.step()
    # A stamp is taken in mid-batch, so a timed batch's cost lies on both sides of it.
    spans = [(b[0] - a[0], a[1] or b[1]) for own in stamps for a, b in pairwise(own)]
    usual = statistics.mean(seconds for seconds, touched in spans if not touched)
    extra = sum(seconds - usual for seconds, touched in spans if touched)
    return {
        "batch_ms": 1000 * usual,
        "timed_batches": sum(is_timed for own in stamps for _, is_timed in own),
        "extra_ms": 1000 * extra,
        "slowdown_pct": 100 * extra / (usual * len(spans)),
    }


def first_batch_s(context: str, *, profiled: bool) -> float:
    """A worker's CPU time from its start to its first batch, which is a timed one."""
    loader = DataLoader(
        Work(1, 8), _BATCH, num_workers=1, collate_fn=_collate, multiprocessing_context=context
    )
    with tp.profile() if profiled else nullcontext():
        return float(next(iter(loader))[1])


def handing_out_us() -> dict[str, float]:
    """What the patch adds to the main process's ordinary batch, with the loader's own part left out."""
    loader = DataLoader(Work(400, 8), _BATCH, num_workers=1, collate_fn=_collate, persistent_workers=True)

    def best(batches: Any) -> float:
        rounds = []
        for _ in range(20):
            start = time.thread_time()
            for _ in range(1_000):
                batches._try_put_index()
            rounds.append((time.thread_time() - start) * 1_000)
        return min(rounds)

    with tp.profile(every_n_steps=1_000_000):
        for _ in (batches := iter(loader)):
            pass
        patched = best(batches)
    return {"added_us": patched - best(batches)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workers", description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the lengths of the runs")
    scale = parser.parse_args().scale
    torch.set_num_threads(1)

    def show(name: str, result: object) -> None:
        print(
            name,
            json.dumps(json.loads(json.dumps(result), parse_float=lambda x: round(float(x), 3))),
            flush=True,
        )

    for batches in (8, round(200 * scale)):
        show(f"accuracy/{batches}", accuracy(batches))
    for batches, size in ((30_000, 8), (3_000, 20_000), (400, 400_000)):
        show(f"slowdown/{size}", slowdown(round(batches * scale), size, "fork"))
    show("main", handing_out_us())
    for context in ("fork", "spawn"):
        best = {
            name: min(first_batch_s(context, profiled=name == "profiled_s") for _ in range(3))
            for name in ("plain_s", "profiled_s")
        }
        show(f"first batch/{context}", best)


if __name__ == "__main__":
    main()
