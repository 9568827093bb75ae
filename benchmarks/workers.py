"""Dataloader workers: the worker tree against times that the dataset takes itself, and what it costs."""

import inspect
import io
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_treeprof as tp

_BATCH, _WORKERS = 16, 2
# Those around the batches that are timed whatever they cost.
_FLOOR_SPANS = 8

# In a worker: the seconds that each piece of the batch took, by its own clock.
_true: defaultdict[str, float] = defaultdict(float)


class Compose:
    def __init__(self, transforms: Sequence[Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)
        self.names = [getattr(transform, "__name__", type(transform).__name__) for transform in transforms]

    def __call__(self, x: Any) -> Any:
        for name, transform in zip(self.names, self.transforms, strict=True):
            start = time.perf_counter()
            x = transform(x)
            _true[name] += time.perf_counter() - start
        return x


def _squares(count: int) -> int:
    total = 0
    for i in range(count):
        total += i * i
    return total


class PurePython:
    def __call__(self, x: Any) -> Any:
        _squares(5_000)
        return x


class Product(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ x


def sleeps(x: Any) -> Any:
    time.sleep(0.0005)
    return x


def parse() -> None:
    _squares(10_000)


def read() -> None:
    time.sleep(0.0005)


class Planted(Dataset[Any]):
    """Pure Python, a C call and a sleep, as transforms and as functions."""

    def __init__(self) -> None:
        self.item = torch.rand(256, 256)
        self.transform = Compose([PurePython(), Product(), sleeps])

    def __getitem__(self, index: int) -> Any:
        for function in (parse, read):
            start = time.perf_counter()
            function()
            _true[function.__name__] += time.perf_counter() - start
        return self.transform(self.item)


class Photos(Dataset[Any]):
    """A JPEG of ImageNet's usual size, through torchvision's transforms."""

    def __init__(self, version: int) -> None:
        from PIL import Image
        from torchvision import transforms
        from torchvision.transforms import v2

        pixels = torch.randint(255, (60, 80, 3), dtype=torch.uint8).numpy()
        Image.fromarray(pixels).resize((500, 375)).save(file := io.BytesIO(), "jpeg")
        self.jpeg = file.getvalue()
        kit = transforms if version == 1 else v2
        steps = [kit.RandomResizedCrop(224), kit.RandomHorizontalFlip(), kit.RandAugment()]
        if version == 1:
            steps.append(transforms.ToTensor())
        else:
            steps = [v2.ToImage(), *steps, v2.ToDtype(torch.float32, scale=True)]
        self.transform = Compose([*steps, kit.Normalize([0.5] * 3, [0.2] * 3)])

    def decode(self) -> Any:
        from PIL import Image

        return Image.open(io.BytesIO(self.jpeg)).convert("RGB")

    def __getitem__(self, index: int) -> Any:
        start = time.perf_counter()
        image = self.decode()
        _true["Photos.decode"] += time.perf_counter() - start
        return self.transform(image)


class Scale(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * 1.01


class Even(Dataset[Any]):
    """Every sample takes the same time, so that a small cost shows."""

    def __init__(self, size: int) -> None:
        self.item = torch.rand(size)
        self.transform = Compose([Scale(), torch.sin, Scale(), torch.cos, Scale(), torch.sum])

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.item)


def _loader(dataset: Dataset[Any], batches: int, collate: Any, **options: Any) -> DataLoader[Any]:
    options = {"num_workers": _WORKERS, "multiprocessing_context": "fork", **options}
    return DataLoader(dataset, _BATCH, sampler=range(batches * _BATCH), collate_fn=collate, **options)


def _true_times(_: object) -> dict[str, float]:
    times = dict(_true)
    _true.clear()
    return times


def accuracy(make: Callable[[], Dataset[Any]], batches: int) -> dict[str, Any]:
    """The error of each piece with 2% of a batch, against its own mean over all batches, timed or not."""
    true_ms: Counter[str] = Counter()
    with tp.profile() as profile:
        for times in _loader(make(), batches, _true_times):
            true_ms.update({name: 1000 * seconds / batches for name, seconds in times.items()})
            profile.step()
    rows = [row for row in profile.report.rows() if row["tree"] == "worker"]
    found = {row["path"][-1]: row["cpu_ms"] for row in rows}
    large = {name: ms for name, ms in true_ms.items() if ms > 0.02 * true_ms.total()}
    return {
        "batch_ms": true_ms.total(),
        "timed_batches": rows[0]["steps"],
        "error_pct": {name: 100 * (found.get(name, 0) / ms - 1) for name, ms in large.items()},
    }


def _stamp(_: object) -> tuple[float, float, bool]:
    """The time, the worker's CPU time, and whether this batch is being timed."""
    return time.perf_counter(), time.process_time(), hasattr(Compose.__call__, "__wrapped__")


def slowdown(size: int, seconds: float) -> dict[str, Any]:
    """What the timed batches add, against the run's other batches, which run none of the profiler's code.

    One worker sets the pace, so it never waits. Comparing two runs instead would drown 1% in noise.
    """
    stamps: list[tuple[float, float, bool]] = []
    with tp.profile() as profile:
        for stamp in _loader(Even(size), 10**7, _stamp, num_workers=1, prefetch_factor=8):
            stamps.append(stamp)
            profile.step()
            if stamp[0] - stamps[0][0] > seconds:
                break
    found: dict[str, Any] = {"batches": len(stamps), "timed_batches": sum(stamp[2] for stamp in stamps)}
    for column, clock in enumerate(("wall", "cpu")):
        # A stamp is taken in mid-batch, so a timed batch's cost lies on both sides of it.
        spans: dict[bool, list[float]] = {False: [], True: []}
        for before, after in pairwise(stamps):
            spans[before[2] or after[2]].append(after[column] - before[column])
        usual, touched = statistics.mean(spans[False]), len(spans[True])
        whole = usual * (len(stamps) - 1)
        error = statistics.stdev(spans[False]) * math.sqrt(touched + touched**2 / len(spans[False]))
        found[clock] = {
            "batch_ms": 1000 * usual,
            "slowdown_pct": 100 * (sum(spans[True]) - usual * touched) / whole,
            "first_spans_ms": 1000 * sum(seconds - usual for seconds in spans[True][:_FLOOR_SPANS]),
            "standard_error_pct": 100 * error / whole,
        }
    return found


def start_up(context: str, rounds: int) -> dict[str, float]:
    """The best time of a pass over one batch. It is timed, so a spawned worker imports the profiler."""
    seconds: dict[str, list[float]] = {"plain_s": [], "profiled_s": []}
    for name in list(seconds) * rounds:
        loader = _loader(Even(8), 1, _stamp, num_workers=1, multiprocessing_context=context)
        with tp.profile() if name == "profiled_s" else nullcontext():
            start = time.perf_counter()
            seconds[name].append(next(iter(loader))[0] - start)
    return {name: min(found) for name, found in seconds.items()}


def main_process() -> dict[str, float]:
    """What following a loader adds to taking a batch that is not timed."""
    loader = DataLoader(range(1_000), batch_size=None, collate_fn=int)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with tp.profile(every_n_steps=10**9) as profile:
        for is_followed in [False, True] * 30:
            profile.step()
            take = type(batches := iter(loader)).__next__
            take = take if is_followed else inspect.unwrap(take)
            start = time.perf_counter()
            for _ in range(len(loader)):
                take(batches)
            seconds[is_followed].append(time.perf_counter() - start)
    return {"added_us": 1e6 * (min(seconds[True]) - min(seconds[False])) / len(loader)}


PARTS: dict[str, Callable[[], dict[str, Any]]] = {
    "accuracy-planted": partial(accuracy, Planted, 200),
    "accuracy-planted-short": partial(accuracy, Planted, 10),
    "slowdown-tiny": partial(slowdown, 2_000, 20),
    "slowdown-light": partial(slowdown, 50_000, 20),
    "slowdown-heavy": partial(slowdown, 400_000, 20),
    "start-fork": partial(start_up, "fork", 10),
    "start-spawn": partial(start_up, "spawn", 3),
    "main-process": main_process,
}
if find_spec("torchvision"):
    PARTS |= {f"accuracy-v{version}": partial(accuracy, partial(Photos, version), 200) for version in (1, 2)}


def measure(name: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    return PARTS[name]()
