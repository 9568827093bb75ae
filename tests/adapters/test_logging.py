"""Rows for what Lightning does outside its own actions."""

import copy
import pickle

import pytest
import torch
from jobs import Job, delay, fit, loader, rows, self_ms
from lightning.pytorch.loggers import CSVLogger, Logger
from torchmetrics import MeanMetric


class Remote(Logger):
    name, version = "remote", 0

    def log_hyperparams(self, params):
        delay(300)

    def log_metrics(self, metrics, step=None):
        delay(10)
        self.save()

    def save(self):
        delay(1)


class Mirror(Remote):
    def log_metrics(self, metrics, step=None):
        delay(2)
        super().log_metrics(metrics, step)


class Area(MeanMetric):
    def compute(self):
        delay(1000)
        return super().compute()


class Logging(Job):
    def __init__(self, width=8):
        super().__init__(blocks=1)
        self.save_hyperparameters()
        self.areas = torch.nn.ModuleList([Area(), Area()])

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx))
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        delay(10)
        self.areas[dataloader_idx].update(batch.mean())
        self.log("auc", self.areas[dataloader_idx])


def test_each_logger_and_the_hyperparameters_have_a_row(clock):
    (report,) = fit(Logging(), logger=[Remote(), Mirror()], log_every_n_steps=1, limit_val_batches=0)
    assert self_ms(report) == {"log metrics/Remote": 12, "log metrics/Mirror": 14}
    row = rows(report)["log metrics/Mirror"]
    assert (row["kind"], row["calls"]) == ("logger", 2 * row["steps"])
    assert row["source"] == f"{__file__}:{Mirror.log_metrics.__code__.co_firstlineno}"
    assert self_ms(report, "between") == {
        f"save hyperparameters/{name}": 301 for name in ("Remote", "Mirror")
    }
    assert report.findings[0]["kind"] == "logger"


def test_the_profilers_own_logging_is_its_own_time(clock):
    _, second = fit(logger=Remote(), max_epochs=2)
    assert self_ms(second, "between") == {"profiler": 12}


@pytest.mark.parametrize("loaders", [1, 2])
def test_a_logged_metric_is_computed_between_steps(clock, loaders):
    (report,) = fit(Logging(), val=[loader(3) for _ in range(loaders)])
    assert self_ms(report, "val") == {"validation_step": 10}
    assert rows(report, "val")[""]["steps"] == 3 * loaders
    assert self_ms(report, "between") == {"auc: Area.compute": 1000 * loaders}


def test_a_metric_that_a_callback_asks_for_is_under_that_callback(clock):
    class Training(Logging):
        def training_step(self, batch, batch_idx):
            self.areas[0].update(batch.mean())
            self.log("auc", self.areas[0], on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            assert "auc" in self.trainer.callback_metrics

    (report,) = fit(Training(), limit_val_batches=0)
    assert self_ms(report, "between") == {"on_train_epoch_end/auc: Area.compute": 1000}


def test_the_progress_bar_and_gradient_clipping_have_rows():
    (report,) = fit(enable_progress_bar=True, gradient_clip_val=1)
    assert "configure_gradient_clipping" in rows(report)
    assert any(path.endswith("ProgressBar.on_train_batch_end") for path in rows(report))


def test_a_loggers_methods_can_be_stored_compared_and_pickled():
    logger = CSVLogger(".")
    before, methods = logger.log_metrics, dict(vars(CSVLogger))

    class Storing(Job):
        def on_train_start(self):
            self.stored = self.logger.log_metrics
            assert self.stored == before
            for twin in (
                pickle.loads(pickle.dumps(Remote().log_metrics)),
                copy.deepcopy(Remote().log_metrics),
            ):
                twin({})

    fit(model := Storing(), logger=[logger, Remote()])
    assert model.stored == logger.log_metrics
    model.stored({"late": 1}, 0)
    assert logger.experiment.metrics[-1]["late"] == 1
    assert dict(vars(CSVLogger)) == methods
