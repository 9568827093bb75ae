"""Jobs that spend their time on saving, validating, logging, callbacks and metrics."""

import json
import time
import zlib
from functools import partial
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import Logger
from torch import Tensor
from torch.utils.data import DataLoader

from .. import tasks
from ..case import Case, Fixes, Job
from ..tasks import Classifier, suggested
from .loading import Batches, Documents, workers


class Tracker(Logger):
    """Stands for a tracking server that is called in the training thread."""

    name, version = "tracker", 0

    def __init__(self, latency_s: float) -> None:
        super().__init__()
        self.latency_s = latency_s

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        pass

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        json.dumps(metrics)
        time.sleep(self.latency_s)


class WeightHistograms(L.Callback):
    def __init__(self, every: int = 1) -> None:
        self.every, self.quantiles = every, {}

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        if trainer.global_step % self.every == 0:
            for name, weights in module.named_parameters():
                self.quantiles[name] = weights.detach().flatten().quantile(torch.linspace(0, 1, 11))


class Heartbeat(L.Callback):
    """Stands for a request to a scheduler on every step."""

    def __init__(self, latency_s: float) -> None:
        self.latency_s = latency_s

    def on_train_batch_end(self, *_: Any) -> None:
        time.sleep(self.latency_s)


class ModelSizeProgressBar(TQDMProgressBar):
    def get_metrics(self, trainer: L.Trainer, module: L.LightningModule) -> dict[str, Any]:
        data = b"".join(weights.detach().numpy().tobytes() for weights in module.parameters())
        return {**super().get_metrics(trainer, module), "zipped": len(zlib.compress(data, 1))}


class WithVocabulary(Classifier):
    def __init__(self, net: torch.nn.Module, vocabulary: dict[str, int], ignore: list[str]) -> None:
        super().__init__(net)
        self.save_hyperparameters(ignore=["net", *ignore])


def edit_distance() -> Any:
    from torchmetrics import CatMetric

    class EditDistance(CatMetric):
        def update(self, logits: Tensor, labels: Tensor) -> None:
            super().update(torch.stack([logits.argmax(-1), labels], 1).view(-1, 64, 2))

        def compute(self) -> Tensor:
            distances = []
            for pairs in super().compute().tolist():
                row = list(range(len(pairs) + 1))
                for guess, _ in pairs:
                    above, row = row, [row[0] + 1]
                    for n, (_, label) in enumerate(pairs):
                        row.append(min(above[n] + (guess != label), above[n + 1] + 1, row[n] + 1))
                distances.append(row[-1])
            return torch.tensor(distances).float().mean()

    return EditDistance()


def _saving(fixes: Fixes, **now: Any) -> dict[str, Any]:
    options = suggested(fixes, "checkpoint_saving", now, {name: 10 * value for name, value in now.items()})
    return {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(**options)]}


def _validating(fixes: Fixes, **now: Any) -> dict[str, Any]:
    return suggested(fixes, "validation", now, {name: 4 * value for name, value in now.items()})


def _logging(fixes: Fixes, logger: Logger, every: int) -> dict[str, Any]:
    return {
        "logger": logger,
        **suggested(fixes, "logger", {"log_every_n_steps": every}, {"log_every_n_steps": 50}),
    }


def _with_frozen_table(task: tasks.Task, megabytes: int) -> Classifier:
    module = Classifier(task.net)
    module.register_buffer("table", torch.ones(megabytes * 250_000))
    return module


def saves_by_steps(task: partial[tasks.Task], megabytes: int, every: int, fixes: Fixes) -> Job:
    made = task()
    options = _saving(fixes, every_n_train_steps=every)
    return Job(_with_frozen_table(made, megabytes), made.loader(50), trainer=options)


def saves_with_each_validation(fixes: Fixes) -> Job:
    task = tasks.images(16)
    options = {"val_check_interval": 10, **_saving(fixes)}
    return Job(_with_frozen_table(task, 60), task.loader(50), task.loader(1), options)


def saves_each_epoch(fixes: Fixes) -> Job:
    task, options = tasks.images(16), _saving(fixes, every_n_epochs=1)
    every = options["callbacks"][0].every_n_epochs
    return Job(_with_frozen_table(task, 120), task.loader(8), None, options, 1 + every, every)


def validates_each_epoch(fixes: Fixes) -> Job:
    task, options = tasks.text(), _validating(fixes, check_val_every_n_epoch=1)
    every = options["check_val_every_n_epoch"]
    return Job(Classifier(task.net), task.loader(10), task.loader(70), options, 2 * every, every)


def large_hyperparameters(fixes: Fixes) -> Job:
    task, vocabulary = tasks.text(), {f"token{index}": index for index in range(15_000)}
    module = WithVocabulary(task.net, vocabulary, ["vocabulary"] * ("logger" in fixes))
    return Job(module, task.loader(60), epochs=1)


def validates_often(task: partial[tasks.Task], batches: int, every: int, fixes: Fixes) -> Job:
    made = task()
    return Job(
        Classifier(made.net),
        made.loader(50),
        made.loader(batches),
        _validating(fixes, val_check_interval=every),
    )


def tracks(task: partial[tasks.Task], latency_s: float, every: int, fixes: Fixes) -> Job:
    made = task()
    return Job(Classifier(made.net), made.loader(50), trainer=_logging(fixes, Tracker(latency_s), every))


def calls_back(task: partial[tasks.Task], callback: partial[L.Callback], fixes: Fixes) -> Job:
    made, callbacks = task(), [] if "callback" in fixes else [callback()]
    has_bar = any(isinstance(one, TQDMProgressBar) for one in callbacks)
    return Job(
        Classifier(made.net),
        made.loader(40),
        trainer={"callbacks": callbacks, "enable_progress_bar": has_bar},
    )


def callback_hidden_by_gpu(fixes: Fixes) -> Job:
    torch.set_float32_matmul_precision("high")
    task = tasks.text(1024, 4, 512, 32)
    loader = DataLoader([tuple(part.pin_memory() for part in task.batch)] * 30, batch_size=None)
    return Job(
        Classifier(task.net), loader, trainer={"callbacks": [] if "callback" in fixes else [Heartbeat(0.06)]}
    )


def ranks_classes(fixes: Fixes) -> Job:
    from torchmetrics import AUROC

    task = tasks.tabular(256, 256, classes=500)
    metric = None if "metric_compute" in fixes else AUROC("multiclass", num_classes=500, validate_args=False)
    return Job(Classifier(task.net, metric), task.loader(60), task.loader(40))


def scores_text(fixes: Fixes) -> Job:
    task = tasks.text()
    metric = None if "metric_compute" in fixes else edit_distance()
    return Job(Classifier(task.net, metric), task.loader(50), task.loader(70))


def saves_and_scores(fixes: Fixes) -> Job:
    task = tasks.text(96, 1)
    module = _with_frozen_table(task, 80)
    module.metric = None if "metric_compute" in fixes else edit_distance()
    return Job(module, task.loader(60), task.loader(70), _saving(fixes, every_n_train_steps=6))


def loader_and_logger(fixes: Fixes) -> Job:
    loader = DataLoader(Documents(8 * 50, 3000), batch_size=8, **workers(fixes, 0))
    return Job(Classifier(tasks.text(96).net), loader, trainer=_logging(fixes, Tracker(0.006), 1))


def validation_callback_and_saves(fixes: Fixes) -> Job:
    task = tasks.images(16)
    options = {**_validating(fixes, val_check_interval=10), **_saving(fixes, every_n_train_steps=10)}
    options["callbacks"] += [] if "callback" in fixes else [Heartbeat(0.006)]
    return Job(_with_frozen_table(task, 25), task.loader(50), task.loader(40), options)


def startup_metric_and_logger(fixes: Fixes) -> Job:
    task = tasks.text()
    options = suggested(fixes, "worker_startup", {"num_workers": 2}, {"persistent_workers": True})
    module = Classifier(task.net, None if "metric_compute" in fixes else edit_distance())
    train = Batches(task.batch, 50, connect_s=1.5).loader(**options)
    return Job(module, train, task.loader(70), _logging(fixes, Tracker(0.012), 2))


_IMAGES, _TEXT, _TABULAR = partial(tasks.images, 16), partial(tasks.text), partial(tasks.tabular)

CASES = [
    Case("checkpoint-text", ("checkpoint_saving",), partial(saves_by_steps, _TEXT, 20, 5)),
    Case("checkpoint-tabular", ("checkpoint_saving",), partial(saves_by_steps, _TABULAR, 40, 10)),
    Case("checkpoint-each-validation", ("checkpoint_saving",), saves_with_each_validation),
    Case("checkpoint-each-epoch", ("checkpoint_saving",), saves_each_epoch),
    Case("validation-each-epoch", ("validation",), validates_each_epoch),
    Case("logger-hyperparameters", ("logger",), large_hyperparameters),
    Case("validation-images", ("validation",), partial(validates_often, _IMAGES, 30, 10)),
    Case("validation-text", ("validation",), partial(validates_often, _TEXT, 10, 5)),
    Case("logger-each-step", ("logger",), partial(tracks, _TABULAR, 0.013, 1)),
    Case("logger-every-tenth", ("logger",), partial(tracks, _TEXT, 0.1, 10)),
    Case("callback-histograms", ("callback",), partial(calls_back, _IMAGES, partial(WeightHistograms))),
    Case(
        "callback-now-and-then", ("callback",), partial(calls_back, _TABULAR, partial(WeightHistograms, 10))
    ),
    Case("callback-progress-bar", ("callback",), partial(calls_back, _TEXT, partial(ModelSizeProgressBar))),
    Case("callback-gpu-hides-part", ("callback",), callback_hidden_by_gpu, on_gpu=True),
    Case("metric-auroc", ("metric_compute",), ranks_classes),
    Case("metric-edit-distance", ("metric_compute",), scores_text),
    Case("mixed-saves-metric", ("checkpoint_saving", "metric_compute"), saves_and_scores),
    Case("mixed-loader-logger", ("data_loading", "logger"), loader_and_logger, cores=3),
    Case(
        "mixed-validation-callback-saves",
        ("validation", "callback", "checkpoint_saving"),
        validation_callback_and_saves,
    ),
    Case(
        "mixed-startup-metric-logger",
        ("worker_startup", "metric_compute", "logger"),
        startup_metric_and_logger,
        cores=2,
    ),
]
