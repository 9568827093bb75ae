"""Saving, validation, loggers, callbacks and metrics. A twin applies the fix, on the injected clock."""

import re
from datetime import timedelta

import jobs
import lightning as L
import pytest
import torch
from jobs import Job, Uploader, delay, fit, loader
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import Logger
from torchmetrics import SumMetric

import lightning_treeprof as tp

pytestmark = pytest.mark.usefixtures("clock", "delays_are_work")


class Tracker(Logger):
    name, version = "tracker", 0

    def __init__(self, ms=0, hyperparameters_ms=0):
        super().__init__()
        self.ms, self.hyperparameters_ms = ms, hyperparameters_ms

    def log_hyperparams(self, params):
        delay(self.hyperparameters_ms)

    def log_metrics(self, metrics, step=None):
        delay(self.ms * ("loss" in metrics or "lr-SGD" in metrics or "score" in metrics))


class Score(SumMetric):
    def compute(self):
        delay(1000)
        return super().compute()


class Timed(Job):
    def __init__(self, step_ms=4, save_ms=0, metric=None):
        super().__init__(blocks=1, forward={0: step_ms})
        self.save_ms, self.metric = save_ms, metric

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx))
        return loss

    def validation_step(self, batch, batch_idx):
        self(batch)
        if self.metric is not None:
            self.metric.update(1)
            self.log("val_score", self.metric)

    def on_save_checkpoint(self, checkpoint):
        delay(self.save_ms)


def epochs(model, batches=20, val=None, **options):
    """Of this run alone, with no warm-up to set any steps apart."""
    reports = fit(model, loader(batches), val and loader(val), {"warmup_steps": 0}, **options)
    return [report for report in reports if report.run_id == reports[-1].run_id]


def saving(**options):
    return {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(**options)]}


def only(report):
    (diagnosis,) = report.diagnoses
    assert len(diagnosis["title"]) <= 70
    place = diagnosis["phase"], diagnosis["tree"], diagnosis["path"]
    assert place in [(row["phase"], row["tree"], row["path"]) for row in report.rows()]
    return diagnosis


def setting(diagnosis):
    name, value = re.search(r"(\w+)=(\d+\.0|\d+|True)", diagnosis["fix"]).groups()
    return {name: True if value == "True" else float(value) if "." in value else int(value)}


def assert_gain(report, twins, diagnosis=None, within=1):
    measured = 100 * (1 - sum(twin.wall_s for twin in twins) / len(twins) / report.wall_s)
    assert (diagnosis or only(report))["gain_pct"] == pytest.approx(measured, abs=within)


def test_a_default_trainer_with_a_short_epoch_is_healthy():
    options = {"logger": Tracker(5), "enable_checkpointing": True, "enable_progress_bar": True}
    reports = epochs(Timed(save_ms=60), 10, 4, max_epochs=2, num_sanity_val_steps=2, **options)
    assert [report.diagnoses for report in reports] == [[], []]


def test_a_logger_that_takes_13_ms_of_a_17_ms_step():
    (report,) = epochs(Timed(), 40, logger=Tracker(13), log_every_n_steps=1)
    found = only(report)
    assert (found["cause"], found["path"][-1]) == ("logger", "Tracker")
    assert "Tracker" in found["title"]
    assert found["evidence"] == "40 calls took 13.0 ms each."
    assert "test_chores.py" in found["source"]
    twins = epochs(Timed(), 40, logger=Tracker(13), **setting(found))
    assert_gain(report, twins)
    assert twins[0].diagnoses == []


def test_a_monitor_logs_at_the_trainers_interval():
    options = {"logger": Tracker(20), "callbacks": [LearningRateMonitor("step")], "log_every_n_steps": 2}
    (report,) = epochs(Timed(), **options)
    assert list(setting(only(report))) == ["log_every_n_steps"]
    assert only(report)["gain_pct"] > 80


def test_no_interval_applies_to_a_test_run_or_to_direct_calls():
    class Chatty(Timed):
        def test_step(self, batch, batch_idx):
            self.log("score", self(batch).sum(), on_step=True, on_epoch=False)

        def on_train_batch_end(self, *_):
            self.logger.log_metrics({"score": 1})

    jobs.trainer(tp.TreeProfiler("test"), logger=Tracker(12)).test(Chatty(), loader(20), verbose=False)
    found = only(*tp.load("test"))
    assert (setting_names(found), found["gain_pct"]) == (["on_step"], pytest.approx(75))
    assert only(*epochs(Chatty(), logger=Tracker(12)))["fix"] == "Try logging 1/200 as often."


def setting_names(diagnosis):
    return re.findall(r"(\w+)=", diagnosis["fix"])


def test_saving_large_hyperparameters_is_named():
    model = Timed()
    model.save_hyperparameters({"vocabulary": [1]})
    first, second = epochs(model, logger=Tracker(hyperparameters_ms=3000), max_epochs=2)
    found = only(first)
    assert (found["cause"], found["path"]) == ("logger", ("between", "save hyperparameters"))
    assert found["gain_pct"] == pytest.approx(100 * 3000 / 3080)
    assert second.diagnoses == []


def test_a_checkpoint_that_is_most_of_the_epoch():
    (report,) = epochs(Timed(save_ms=1900), 25, enable_checkpointing=True)
    found = only(report)
    assert (found["cause"], found["evidence"]) == ("checkpoint_saving", "1 save took 1.90 s.")
    assert_gain(report, epochs(Timed(save_ms=1900), 25, **saving(**setting(found))))


def test_saves_every_few_steps():
    (report,) = epochs(Timed(50, save_ms=50), 50, **saving(every_n_train_steps=5))
    assert setting(only(report)) == {"every_n_train_steps": 50}
    assert_gain(report, twins := epochs(Timed(50, save_ms=50), 50, **saving(every_n_train_steps=50)))
    assert twins[0].diagnoses == []


def test_saves_by_the_clock():
    (report,) = epochs(Timed(100, save_ms=100), 5, **saving(train_time_interval=timedelta(microseconds=1)))
    assert only(report)["fix"] == "Try ModelCheckpoint(train_time_interval=timedelta(seconds=50))."


def test_saves_that_follow_each_validation():
    (report,) = epochs(Timed(50, save_ms=80), 20, 1, val_check_interval=10, **saving())
    assert report.diagnoses == []
    (report,) = epochs(Timed(50, save_ms=300), 20, 1, val_check_interval=5, **saving())
    found = next(one for one in report.diagnoses if one["cause"] == "checkpoint_saving")
    twins = epochs(Timed(50, save_ms=300), 20, 1, val_check_interval=5, **saving(**setting(found)))
    assert_gain(report, twins, found)


@pytest.mark.parametrize(("val", "every", "fix"), [(1, 2, 10), (8, 5, 1.0)])
def test_frequent_validation(val, every, fix):
    (report,) = epochs(Timed(40), 20, val, val_check_interval=every)
    found = only(report)
    assert (found["cause"], setting(found)) == ("validation", {"val_check_interval": fix})
    assert_gain(report, epochs(Timed(40), 20, val, **setting(found)))


def test_one_validation_an_epoch_has_to_outweigh_training():
    assert epochs(Timed(100), 10, 6)[0].diagnoses == []
    (report,) = epochs(Timed(100), 3, 4)
    every = setting(only(report))
    twins = epochs(Timed(100), 3, 4, max_epochs=every["check_val_every_n_epoch"], **every)
    assert_gain(report, twins)
    assert twins[-1].diagnoses == []


def test_an_unfinished_epoch_knows_how_many_validations_are_to_come():
    class Interrupted(Timed):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                raise KeyError

    with pytest.raises(KeyError):
        epochs(Interrupted(200), 1000, 2, val_check_interval=2)
    assert setting(only(*tp.load("."))) == {"val_check_interval": 10}


def test_a_metric_that_takes_a_second():
    (report,) = epochs(Timed(10, metric=Score()), 20, 10, enable_progress_bar=True)
    found = only(report)
    assert (found["cause"], found["phase"]) == ("metric_compute", "between")
    assert found["evidence"] == "Logged as 'val_score', it took 1.00 s in 1 call."
    assert "test_chores.py" in found["source"]
    assert_gain(report, epochs(Timed(10), 20, 10))


def test_a_slow_callback():
    (report,) = epochs(Timed(), callbacks=[Uploader(12)])
    found = only(report)
    assert (found["cause"], found["title"]) == ("callback", "The callback Uploader is slow")
    assert "jobs.py" in found["source"]
    assert_gain(report, epochs(Timed()))


def test_one_slow_call_of_a_callback_is_chance():
    class Hiccup(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            delay(200 * (trainer.global_step == 7))

    assert epochs(Timed(), callbacks=[Hiccup()])[0].diagnoses == []


def test_one_very_slow_call_is_not_spread_over_the_rest():
    class Upload(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            delay(3000 * (trainer.global_step == 7))

    found = only(*epochs(Timed(), callbacks=[Upload()]))
    assert "calls of on_train_batch_end took 3.00 s (the longest 3.00 s)" in found["evidence"]


def test_a_slow_progress_bar_in_a_prediction():
    class RemoteProgressBar(TQDMProgressBar):
        def on_predict_batch_end(self, *_):
            delay(12)

    options = {"callbacks": [RemoteProgressBar()], "enable_progress_bar": True}
    jobs.trainer(tp.TreeProfiler("."), **options).predict(Timed(), loader(20))
    found = only(*tp.load("."))
    assert (found["fix"], found["gain_pct"]) == ("Try enable_progress_bar=False.", pytest.approx(75))


def test_three_causes_are_ranked_and_share_no_time(capsys):
    from lightning_treeprof._cli.main import main

    class Reporter(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            delay(10)
            trainer.logger.log_metrics({"score": 1})
            if trainer.global_step % 5 == 0:
                trainer.save_checkpoint("latest.ckpt")

    (report,) = epochs(Timed(save_ms=150), logger=Tracker(20), callbacks=[Reporter()])
    gains = {one["cause"]: one["gain_pct"] for one in report.diagnoses}
    assert list(gains) == ["checkpoint_saving", "logger", "callback"]
    assert gains["callback"] == pytest.approx(100 * 10 / 64)
    assert sum(gains.values()) < 100 * 60 / 64
    capsys.readouterr()
    main(["show", "."])
    shown = capsys.readouterr().out
    assert all(one["title"] in shown for one in report.diagnoses)


def test_a_plain_loop_that_saves_in_a_region():
    model = jobs.Net(1, {0: 10})
    with tp.profile(model, warmup_steps=0) as prof:
        for step in range(20):
            jobs.train_step(model)
            if step % 4 == 0:
                with tp.region("save_checkpoint"):
                    torch.save(model.state_dict(), "model.pt")
                    delay(60)
            prof.step()
    found = only(prof.report)
    assert (found["cause"], found["fix"]) == ("checkpoint_saving", "Try saving 1/50 as often.")
