"""What a Trainer's steps, phases and epochs become."""

import time

import jobs
import lightning as L
import pytest
import torch
from jobs import Job, Uploader, delay, fit, load, loader, rows, self_ms, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader, IterableDataset

import lightning_treeprof as tp


class SlowToSave(Job):
    def on_save_checkpoint(self, checkpoint):
        delay(50 * (self.current_epoch + 1))


class SlowSGD(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        delay(3)
        return loss


class WithSlowOptimizer(Job):
    def configure_optimizers(self):
        return SlowSGD(self.parameters(), lr=0.01)


def test_each_planted_delay_is_on_its_own_row_and_no_other(clock):
    model = WithSlowOptimizer(forward={1: 8}, backward={2: 6})
    (report,) = fit(model, loader(ms=10), callbacks=[Uploader(4)])
    shared = {"data wait": 10, "optimizer": 3, "callbacks/Uploader.on_train_batch_end": 4}
    assert self_ms(report) == {**shared, "training_step": 8, "backward": 6}
    assert self_ms(report, tree="sampled") == {**shared, "training_step/blocks/1": 8, "backward/blocks/2": 6}
    assert report.wall_s == pytest.approx(8 * 0.031)
    assert (rows(report)[""]["steps"], rows(report, "warmup")[""]["steps"]) == (6, 2)
    optimizer = rows(report)["optimizer"]
    assert (optimizer["min_ms"], optimizer["max_ms"], optimizer["cpu_std_ms"]) == (3, 3, 0)


def test_real_sleeps_and_wall_time():
    """A sleep is never short, so the lower bounds hold on any machine; benchmarks/ has the upper ones."""
    started = time.perf_counter()
    (report,) = fit(Job(forward={1: 8}, backward={2: 6}), loader(ms=10), options={})
    assert 8 * 0.024 < report.wall_s < time.perf_counter() - started
    assert self_ms(report)["data wait"] >= 10
    assert self_ms(report, tree="sampled")["training_step/blocks/1"] >= 8
    assert self_ms(report, tree="sampled")["backward/blocks/2"] >= 6
    assert report.overhead_pct > 0


def test_rows_describe_their_modules(clock):
    (report,) = fit()
    sampled = rows(report, tree="sampled")
    block, container = sampled["backward/blocks/3"], sampled["training_step/blocks"]
    assert (block["kind"], block["module"], block["class_name"]) == ("module", "blocks.3", "Block")
    assert (block["direction"], block["calls"], block["steps"]) == ("backward", 6, 6)
    assert block["source"].endswith(f"jobs.py:{jobs.Block.forward.__code__.co_firstlineno}")
    assert (block["cuda_ms"], block["self_cuda_ms"], block["cuda_std_ms"]) == (None, None, None)
    assert (container["calls"], container["min_ms"], container["direction"]) == (0, None, "forward")
    assert sampled["backward/stem"]["calls"] == 6, "the first layer has a backward"


def test_a_checkpoint_belongs_to_the_epoch_that_it_ends(clock):
    reports = fit(SlowToSave(), max_epochs=2, enable_checkpointing=True)
    row = "callbacks/ModelCheckpoint.on_train_epoch_end/save_checkpoint/on_save_checkpoint"
    assert [self_ms(report, "between") for report in reports] == [{row: 50}, {row: 100}]
    assert [(report.epoch, report.complete) for report in reports] == [(0, True), (1, True)]


@pytest.mark.parametrize("interval", [1.0, 3])
def test_phases_are_kept_apart(clock, interval):
    val = [loader(2, ms=2), loader(3, ms=2)]
    (report,) = fit(train=loader(6, ms=10), val=val, num_sanity_val_steps=1, val_check_interval=interval)
    steps = {phase: rows(report, phase)[""]["steps"] for phase in ("warmup", "train", "val", "sanity")}
    assert steps == {"warmup": 2, "train": 4, "val": 5 if interval == 1 else 10, "sanity": 2}
    assert self_ms(report) == {"data wait": 10}
    assert self_ms(report, "val") == self_ms(report, "sanity") == {"data wait": 2}


@pytest.mark.parametrize("as_callback", [False, True])
def test_every_stage_of_one_trainer_is_a_run(clock, as_callback):
    run = trainer(callbacks=[tp.TreeProfilerCallback()]) if as_callback else trainer(tp.TreeProfiler())
    model, callbacks, profiler = Job(forward={0: 5}), list(run.callbacks), run.profiler
    run.fit(model, loader())
    for call in (run.test, run.validate, run.validate):
        call(model, loader(), verbose=False)
    run.predict(model, loader())
    run.fit_loop.max_epochs = 2
    run.fit(model, loader())
    reports = load("treeprof")
    stages = [("fit", 0), ("test", 0), ("validate", 0), ("validate", 0), ("predict", 0), ("fit", 1)]
    assert [(report.stage, report.epoch) for report in reports] == stages
    assert len({report.run_id for report in reports}) == 6
    for report, phase, hook in zip(
        reports[1:5],
        ("test", "val", "val", "predict"),
        ("test", "validation", "validation", "predict"),
        strict=True,
    ):
        assert self_ms(report, phase, "sampled") == {f"{hook}_step/blocks/0": 5}
    assert (run.callbacks, run.profiler) == (callbacks, profiler)


def test_profiler_and_callbacks_together_report_once(capsys):
    callbacks = [tp.TreeProfilerCallback(), tp.TreeProfilerCallback()]
    assert len(fit(callbacks=callbacks, max_epochs=2)) == 2
    assert capsys.readouterr().out.count("treeprof  fit") == 1


def test_the_callback_works_beside_another_profiler(clock):
    theirs = SimpleProfiler()
    run = trainer(theirs, callbacks=[tp.TreeProfilerCallback()])
    run.fit(Job(), loader(ms=3))
    assert self_ms(load(".")[0]) == {"data wait": 3}
    assert len(theirs.recorded_durations["run_training_batch"]) == 8
    assert run.profiler is theirs


@pytest.mark.parametrize("options", [{}, {"every_n_steps": 1}, {"nvtx": True}, {"ops": tp.Ops(1, 3)}])
def test_weights_are_bit_identical(options):
    reports = jobs.assert_same_training(Job, options, val=loader(2), max_epochs=2, gradient_clip_val=0.5)
    assert len(reports) == 2


def test_accumulation_weighs_stepping_batches_by_their_true_count(clock, no_inspections):
    options = {"warmup_steps": 0, "max_overhead": 1e-9}
    (report,) = fit(WithSlowOptimizer(forward={0: 1}), loader(60), options=options, accumulate_grad_batches=6)
    assert rows(report)["optimizer"]["calls"] == 10
    assert self_ms(report)["optimizer"] == self_ms(report, tree="sampled")["optimizer"] == 0.5


def test_an_optimizer_that_repeats_its_closure(clock):
    class WithLBFGS(Job):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    (report,) = fit(WithLBFGS(forward={0: 2}))
    found = rows(report)
    assert found["training_step"]["calls"] == found["backward"]["calls"] > found["optimizer"]["calls"] == 6
    assert found["optimizer"]["cpu_ms"] == found["optimizer"]["max_ms"] == 0


def test_a_loader_without_a_length(clock, no_inspections):
    class Stream(IterableDataset):
        def __iter__(self):
            for item in jobs.Data(10).items:
                delay(1)
                yield item

    reports = fit(train=DataLoader(Stream(), batch_size=2), options={"warmup_steps": 0}, max_epochs=2)
    assert [rows(report)[""]["steps"] for report in reports] == [5, 5]
    assert [report.wall_s for report in reports] == pytest.approx([0.01, 0.01])


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_a_step_hook_that_fetches_for_itself(clock):
    class Fetching(Job):
        def training_step(self, dataloader_iter):
            return self(next(dataloader_iter)[0]).mean()

    (report,) = fit(Fetching(), loader(ms=4))
    assert self_ms(report) == {"training_step/data wait": 4}
    assert rows(report)[""]["steps"] == 6


class Annotated(jobs.Data):
    @tp.func
    def __getitem__(self, index):
        with tp.region("decode"):
            return super().__getitem__(index)


def test_worker_start_up_is_apart_and_regions_in_workers_are_harmless(no_inspections):
    train = DataLoader(Annotated(12), batch_size=2, num_workers=1)
    reports = fit(train=train, options={"warmup_steps": 0}, max_epochs=2)
    for report in reports:
        assert rows(report, "between")["loader start-up"]["cpu_ms"] > 0
        assert (rows(report)["data wait"]["calls"], rows(report)[""]["steps"]) == (5, 6)
        assert not any("decode" in row["path"] for row in report.rows() if row["tree"] != "worker")


def test_a_resumed_run_appends(tmp_path):
    fit(callbacks=[ModelCheckpoint(".", save_last=True)], enable_checkpointing=True)
    before = (tmp_path / "treeprof/fit-rank0.jsonl").read_bytes()
    trainer(tp.TreeProfiler(), max_epochs=3).fit(Job(), loader(), ckpt_path="last.ckpt")
    assert (tmp_path / "treeprof/fit-rank0.jsonl").read_bytes().startswith(before)
    reports = load(".")
    assert [report.epoch for report in reports] == [0, 1, 2]
    assert reports[0].run_id != reports[1].run_id == reports[2].run_id


def test_report_every_writes_the_epoch_so_far():
    seen = []

    class Reader(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if index in (3, 7):
                (report,) = load(".")
                seen.append((report.complete, rows(report)[""]["steps"]))

    (report,) = fit(options={"report_every": 3, "warmup_steps": 0}, callbacks=[Reader()])
    assert seen == [(False, 3), (False, 6)]
    assert report.complete


def test_report_every_by_time(clock, tmp_path):
    from datetime import timedelta

    fit(train=loader(10, ms=30_000), options={"report_every": timedelta(minutes=2)})
    assert len((tmp_path / "treeprof/fit-rank0.jsonl").read_text().splitlines()) == 3


def test_describe_in_mid_run_prints_and_goes_on(capsys):
    class Curious(Job):
        def on_train_batch_end(self, outputs, batch, index):
            if index == 4:
                self.trainer.profiler.describe()

    (report,) = fit(Curious())
    assert rows(report)[""]["steps"] == 6
    assert capsys.readouterr().out.count("treeprof  fit") == 2


def test_the_users_own_actions_become_regions(clock):
    class Marking(Job):
        def training_step(self, batch, batch_idx):
            with self.trainer.profiler.profile("my action"):
                delay(2)
            return super().training_step(batch, batch_idx)

    assert self_ms(fit(Marking())[0]) == {"training_step/my action": 2}


@pytest.mark.parametrize("options", [{"limit_train_batches": 0}, {"max_epochs": 0}, {"fast_dev_run": True}])
def test_runs_with_hardly_any_steps(options):
    (report,) = fit(**options)
    assert report.complete
    assert "treeprof  fit" in str(report)


def test_the_environment_switch(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TREEPROF", "0")
    assert fit(callbacks=[tp.TreeProfilerCallback()]) == []
    assert not list(tmp_path.iterdir())
    assert "treeprof" not in capsys.readouterr().out


@pytest.mark.parametrize("as_callback", [False, True])
def test_the_pytorch_lightning_package(clock, as_callback):
    import pytorch_lightning as pl

    class OldJob(jobs.Net, pl.LightningModule):
        training_step, configure_optimizers = Job.training_step, Job.configure_optimizers

    how = {"callbacks": tp.TreeProfilerCallback()} if as_callback else {"profiler": tp.TreeProfiler()}
    pl.Trainer(**jobs.QUIET, **how).fit(OldJob(forward={0: 2}), loader())
    assert self_ms(load(".")[0], tree="sampled") == {"training_step/blocks/0": 2}


def test_lightning_cli(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr("sys.argv", ["train.py"])
    (tmp_path / "job.yaml").write_text(
        """
        trainer:
          profiler:
            class_path: lightning_treeprof.TreeProfiler
            init_args:
              filename: x
              report_every: 100
              ops: {start: 2, stop: 4}
        """
    )
    cli = LightningCLI(
        Job,
        args=["--config=job.yaml"],
        run=False,
        trainer_defaults=jobs.QUIET,
        seed_everything_default=False,
    )
    cli.trainer.fit(cli.model, loader())
    assert rows(load("treeprof/fit-x-rank0.jsonl")[0], tree="ops")[""]["steps"] == 2


@pytest.mark.parametrize("make", [tp.TreeProfiler, tp.TreeProfilerCallback, tp.profile])
@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("dirpath", 3, TypeError),
        ("filename", "a/b", ValueError),
        ("max_overhead", 0, ValueError),
        ("max_overhead", float("nan"), ValueError),
        ("max_overhead", "1%", TypeError),
        ("every_n_steps", 0, ValueError),
        ("every_n_steps", True, TypeError),
        ("warmup_steps", -1, ValueError),
        ("report_every", 0, ValueError),
        ("report_every", 1.5, TypeError),
        ("nvtx", "yes", TypeError),
        ("capture", (10, 20), TypeError),
        ("ops", tp.Capture(1, 2), TypeError),
        ("depth", -1, ValueError),
        ("min_pct", 101, ValueError),
        ("sort_by", "size", ValueError),
    ],
)
def test_bad_options_name_the_option_and_the_value(make, option, value, error):
    with pytest.raises(error) as raised:
        make(**{option: value})
    assert f"{option} must be" in str(raised.value)
    assert repr(value) in str(raised.value)


def test_a_hook_that_skips_the_rest_of_the_epoch(clock):
    class Skipping(Job):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 5 else None

    _, report = fit(Skipping(), loader(ms=2), options={}, max_epochs=2)
    assert (rows(report)[""]["steps"], self_ms(report, "between")) == (5, {"data wait": 2})


def test_combined_loaders_and_a_datamodule(clock):
    class Both(L.LightningDataModule):
        def train_dataloader(self):
            delay(7)
            return {"a": loader(ms=1), "b": tp.iter(loader(ms=2), "b")}

        def on_after_batch_transfer(self, batch, dataloader_idx):
            delay(3)
            return batch["a"] + batch["b"]

    trainer(tp.TreeProfiler()).fit(Job(), Both())
    (report,) = load(".")
    assert self_ms(report) == {
        "data wait": 1,
        "data wait/next(b)": 2,
        "transfer/Both.on_after_batch_transfer": 3,
    }
    assert self_ms(report, "between") == {"Both.train_dataloader": 7}


def test_a_long_run_with_validation_in_mid_epoch_and_a_second_trainer_in_a_hook(clock, no_inspections):
    class Evaluator(L.Callback):
        def on_train_batch_end(self, outer, module, outputs, batch, index):
            if index == 150:
                trainer(tp.TreeProfiler("inner")).test(Job(forward={0: 5}), loader(4), verbose=False)

    options = {"every_n_steps": 100, "warmup_steps": 0}
    report, inner = fit(
        Job(forward={1: 2}),
        loader(400, ms=1),
        loader(30, ms=3),
        options,
        callbacks=[Evaluator()],
        val_check_interval=130,
    )
    assert (rows(report)[""]["steps"], rows(report, "val")[""]["steps"]) == (400, 90)
    assert self_ms(report) == {
        "data wait": 1,
        "training_step": 2,
        "callbacks/Evaluator.on_train_batch_end": 0.05,
    }
    assert self_ms(report, "val") == {"data wait": 3, "validation_step": 2}
    assert self_ms(inner, "test", "sampled") == {"test_step/blocks/0": 5}
    assert "Slow step: train step 150" in str(report)
