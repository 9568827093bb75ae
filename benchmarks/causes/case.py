"""A job with planted causes, and how one is measured against its twin."""

import importlib
import logging
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

import lightning_treeprof as tp

from . import traceml

# The causes to fix, each with its diagnosis, which may suggest a setting. It is None if there was none.
Fixes = Mapping[str, dict[str, Any] | None]


@dataclass
class Job:
    module: L.LightningModule
    train: Any
    val: Any = None
    trainer: dict[str, Any] = field(default_factory=dict)
    epochs: int = 2  # The last one is judged. If it is the only one, it includes setting up.
    timed_epochs: int = 1  # Their mean is taken, for work that only some epochs do.


@dataclass(frozen=True)
class Case:
    name: str
    causes: tuple[str, ...]  # The costliest first. A healthy job has none.
    # It runs in a process of its own, so it may change settings of the process.
    make: Callable[[Fixes], Job]
    on_gpu: bool = False
    cores: int = 1  # that it keeps busy


class _Stopwatch(L.Callback):
    """Times the last epochs, and does not rely on the profiler."""

    def __init__(self, path: Path, epochs: int) -> None:
        self._path, self._epochs, self._start = path, epochs, 0.0

    def setup(self, trainer: L.Trainer, module: L.LightningModule, stage: str) -> None:
        self._start = time.perf_counter()

    def on_train_epoch_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if 0 < trainer.current_epoch == trainer.max_epochs - self._epochs:
            self._start = _now(module)

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        _now(module)  # An epoch's GPU work ends within it.

    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if trainer.is_global_zero:
            self._path.write_text(str((_now(module) - self._start) / self._epochs))


def _now(module: L.LightningModule) -> float:
    if module.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


_running: list[Case] = []


def prepare_to_fork() -> None:
    """Imports once what takes each job seconds."""
    for name in ("torch._dynamo", "torch.utils.tensorboard", "torchvision"):
        with suppress(ImportError):
            importlib.import_module(name)


def _fit(fixes: Fixes, folder: Path, under_traceml: bool) -> float:
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    case = _running[-1]
    job = case.make(fixes)
    options = {
        "accelerator": "cuda" if case.on_gpu else "cpu",
        "devices": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "plugins": [LightningEnvironment()],  # Looking for a cluster starts MPI, where that is installed.
        **job.trainer,
    }
    options["callbacks"] = [*options.get("callbacks", ()), _Stopwatch(folder / "seconds", job.timed_epochs)]
    with ExitStack() as stack:
        if under_traceml:
            if not isinstance(job.train, DataLoader):  # It gives no diagnosis without one.
                job.train = DataLoader(list(job.train), batch_size=None)
            options["callbacks"].append(stack.enter_context(traceml.watching(folder, options["devices"])))
        else:
            options["profiler"] = tp.TreeProfiler(folder / "reports")
        stack.enter_context(redirect_stdout(stack.enter_context(open(folder / "output.txt", "w"))))
        trainer = L.Trainer(default_root_dir=folder, max_epochs=job.epochs, **options)
        trainer.fit(job.module, job.train, job.val)
    return float((folder / "seconds").read_text())


def _fit_apart(case: Case, fixes: Fixes, folder: Path, *, under_traceml: bool = False) -> float:
    folder.mkdir(parents=True)
    _running.append(case)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_fit, fixes, folder, under_traceml).result()


def run(case: Case, fixes: Fixes, folder: Path) -> tuple[float, Any]:
    """The last epoch's seconds, and its report on rank 0."""
    seconds = _fit_apart(case, fixes, folder)
    for checkpoint in folder.rglob("*.ckpt"):
        checkpoint.unlink()
    reports = [report for report in tp.load(folder / "reports") if report.rank == 0]
    return seconds, max(reports, key=lambda report: report.epoch)


def _ask_traceml(case: Case, folder: Path) -> dict[str, Any]:
    """Its failure is one of its results, and costs us none of ours."""
    try:
        _fit_apart(case, {}, folder, under_traceml=True)
        return traceml.verdict(folder)
    except Exception as error:
        return {"kind": "failed to run", "summary": repr(error)}


def measure(
    case: Case, keep: Path | None = None, with_traceml: bool = False, rounds: int = 1
) -> dict[str, Any]:
    """The job, then `rounds` times a twin for each cause and the job again. `keep` gets the reports.

    A machine's speed drifts, so each twin is set against the runs of the job just before and after it.
    Gains are medians, predicted and measured alike. What was found, and so the fixes, are the first run's.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(keep or scratch) / case.name
        slow = [run(case, {}, folder / "slow")]
        report = slow[0][1]
        twins: dict[str, list[tuple[float, Any]]] = {cause: [] for cause in case.causes}
        for number in range(rounds if twins else 0):
            suffix = f"-{number + 1}" * bool(number)
            for cause, runs in twins.items():
                runs.append(run(case, {cause: _first(report, cause)}, folder / f"{cause}{suffix}"))
            slow.append(run(case, {}, folder / f"again{suffix}"))
        peer = {"traceml": _ask_traceml(case, Path(scratch) / "traceml")} if with_traceml else {}
    return {
        "planted": case.causes,
        "found": [diagnosis["cause"] for diagnosis in report.diagnoses],
        "gains": {cause: _gain(cause, slow, runs) for cause, runs in twins.items()},
        "seconds": [seconds for seconds, _ in slow],
        **peer,
        "details": {"text": str(report)},
    }


def _first(report: Any, cause: str) -> dict[str, Any] | None:
    return next((diagnosis for diagnosis in report.diagnoses if diagnosis["cause"] == cause), None)


def _gain(cause: str, slow: list[tuple[float, Any]], twins: list[tuple[float, Any]]) -> dict[str, Any]:
    found = [one for _, report in slow if (one := _first(report, cause)) and one["gain_pct"] is not None]
    around = ((before + after) / 2 for (before, _), (after, _) in pairwise(slow))
    measured = [100 * (1 - seconds / base) for (seconds, _), base in zip(twins, around, strict=True)]
    ranges = zip(*(one["gain_range_pct"] for one in found), strict=True)
    return {
        "predicted_pct": median(one["gain_pct"] for one in found) if found else None,
        "range_pct": list(map(median, ranges)) or None,
        "measured_pct": median(measured),
        "rounds_pct": measured,
        "left": [diagnosis["cause"] for diagnosis in twins[0][1].diagnoses],
    }
