"""Function rows: their error on planted functions, the time left unnamed, and what they cost."""

import contextlib
import gc
import io
import logging
import random
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import lightning_treeprof as tp
from lightning_treeprof._collectors.functions.collector import FunctionCollector

from . import workloads

# Where the functions are planted, and how many times their usual size they are there.
PLACES = {
    "hook": 1, "callback": 1, "module": 1, "dataset": 1 / 16, "logger": 1, "loop": 1,
    "every-2nd": 2, "every-20th": 10, "between": 30, "block": 30,
}  # fmt: skip
_BATCH, _STEPS = 16, 120
_NUMBERS = [random.Random(0).random() + random.random() for _ in range(20_000)]


def pure_python(size: float) -> None:
    total = 0
    for number in range(round(60_000 * size)):
        total += number * number


def small_calls(size: float) -> None:
    total = 0
    for number in range(round(60_000 * size)):
        total += abs(number)


def c_call(size: float) -> None:
    sorted(_NUMBERS * round(size) or _NUMBERS[: round(len(_NUMBERS) * size)])


def sleep(size: float) -> None:
    time.sleep(0.002 * size)


class Planted:
    """Runs all four in one place, and keeps their true times."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.ms: defaultdict[str, list[float]] = defaultdict(list)

    def at(self, place: str) -> None:
        for function in (pure_python, small_calls, c_call, sleep) if place == self.place else ():
            start = time.perf_counter()
            function(PLACES[place])
            self.ms[function.__name__].append(1000 * (time.perf_counter() - start))


class Layer(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        self.planted.at("module")
        return super().forward(x)


class Samples(Dataset):
    def __init__(self, planted: Planted, steps: int) -> None:
        self.planted, self.steps = planted, steps

    def __len__(self) -> int:
        return _BATCH * self.steps

    def __getitem__(self, index: int) -> Tensor:
        self.planted.at("dataset")
        return torch.ones(64)


class Hooks(L.Callback):
    def on_train_batch_end(self, trainer: L.Trainer, model: "Model", *rest: Any) -> None:
        model.planted.at("callback")
        for period in ("2nd", "20th"):
            if not (rest[-1] + 1) % int(period[:-2]):
                model.planted.at(f"every-{period}")


class Logger(CSVLogger):
    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        if "loss" in metrics:
            self.planted.at("logger")

    def save(self) -> None:
        pass


class Model(L.LightningModule):
    def __init__(self, planted: Planted) -> None:
        super().__init__()
        self.net = nn.Sequential(Layer(64, 256), *(nn.Linear(256, 256) for _ in range(8)))
        self.planted = self.net[0].planted = planted

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        self.planted.at("hook")
        self.log("loss", loss := self.net(batch).square().mean(), prog_bar=True)
        return loss

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self.log("val_loss", self.net(batch).square().mean())

    def on_train_epoch_end(self) -> None:
        self.planted.at("between")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


def _plain_loop(planted: Planted, device: str) -> tp.Report:
    net = Model(planted).net.to(device)
    with tp.profile(net) as profile:
        planted.at("block")
        for _ in range(_STEPS * (planted.place == "loop")):
            planted.at("loop")
            net(torch.ones(_BATCH, 64, device=device)).sum().backward()
            profile.step()
    return profile.report


def _fit(planted: Planted, device: str, folder: str) -> tp.Report:
    logger = Logger(folder)
    logger.planted = planted
    trainer = L.Trainer(
        accelerator=device, devices=1, max_epochs=1, profiler=tp.TreeProfiler(), callbacks=[Hooks()],
        logger=logger, log_every_n_steps=1, enable_checkpointing=False, limit_val_batches=0,
    )  # fmt: skip
    trainer.fit(Model(planted), DataLoader(Samples(planted, _STEPS), _BATCH))
    return tp.load(folder)[0]


def accuracy(place: str, device: str, folder: str) -> dict[str, Any]:
    """Each function's error in percent of its time in the median step, or None if it has no row."""
    planted = Planted(place)
    report = _plain_loop(planted, device) if place in ("loop", "block") else _fit(planted, device, folder)
    where = {"between": ("between", "steps"), "module": ("train", "sampled")}.get(place, ("train", "steps"))
    rows = [
        row for row in report.rows() if row["kind"] == "function" and (row["phase"], row["tree"]) == where
    ]
    result: dict[str, Any] = {"details": str(report)}
    for name, calls in planted.ms.items():
        size = _BATCH if place == "dataset" else 1
        calls = [sum(calls[start : start + size]) for start in range(0, len(calls), size)]
        true_ms = statistics.median(calls) * len(calls) / (1 if place in ("between", "block") else _STEPS)
        found = [row["cpu_ms"] for row in rows if row["path"][-1] == name]
        result[f"{name}_pct"] = 100 * (sum(found) / true_ms - 1) if found else None
    return result


def unnamed(steps: str, device: str, folder: str) -> dict[str, Any]:
    """The self time of `step` and `between`, in percent of each epoch of a default Trainer."""
    planted = Planted("nowhere")
    trainer = L.Trainer(
        accelerator=device, devices=1, max_epochs=3, profiler=tp.TreeProfiler(), default_root_dir=folder
    )
    trainer.fit(Model(planted), *(DataLoader(Samples(planted, int(steps) // n), _BATCH) for n in (1, 5)))
    reports, shares = tp.load(folder), []
    for report in reports:
        roots = [row for row in report.rows() if row["tree"] == "steps" and len(row["path"]) == 1]
        shares.append(sum(row["self_cpu_ms"] * row["steps"] for row in roots) / report.wall_s / 10)
    return {"unnamed_pct": shares, "details": [str(report) for report in reports]}


def cost(name: str, device: str, folder: str) -> dict[str, Any]:
    """Of 1,000 steps in two epochs: what the timed steps took beyond the median, and the sampler's time."""
    job, timed, seen = workloads.make(name), [], []
    observe = FunctionCollector.observe

    def note(collector: FunctionCollector, step: Any) -> Any:
        seen[:] = [collector]
        timed.extend([len(job.starts)] if collector in step.inspectors else [])
        return observe(collector, step)

    workloads.fit(job, 10)
    FunctionCollector.observe = note
    try:
        run = workloads.fit(job, 500, 2, tp.TreeProfiler())
    finally:
        FunctionCollector.observe = observe
    # A step's times begin in its hook, so the one before has the first part of its cost.
    times, usual_ms = run.step_times, statistics.median(run.step_times)
    timed_ms = sum(times[index] - usual_ms for index in {n - before for n in timed for before in (0, 1)})
    sampler_ms = seen[0]._sampler.cost_ns / 1e6
    return {
        "step_ms": usual_ms,
        "timed_steps": len(timed),
        "timed_ms": timed_ms,
        "sampler_ms": sampler_ms,
        "cost_pct": (timed_ms + sampler_ms) / run.seconds / 10,
        "details": str(run.reports[-1]),
    }


_PARTS: dict[str, Callable[[str, str, str], dict[str, Any]]] = {
    f.__name__: f for f in (accuracy, unnamed, cost)
}


def cases() -> list[tuple[str, str, str]]:
    devices = ["cpu", *["cuda"] * bool(torch.cuda.device_count())]
    found = [("accuracy", place, device) for device in devices for place in PLACES]
    found += [("unnamed", steps, device) for device in devices for steps in ("40", "200")]
    return found + [("cost", "small-gpu" if device == "cuda" else "small-cpu", device) for device in devices]


def measure(part: str, name: str, device: str) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    gc.freeze()  # A full collection of all that was imported would swamp a timed step.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        return _PARTS[part](name, device, folder)
