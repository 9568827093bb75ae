"""What user code sees of a profiled Trainer, and Trainers that are used in less usual ways."""

from contextlib import suppress

import jobs
import lightning as L
import pytest
import torch
from jobs import Job, delay, fit, load, loader, rows
from lightning.pytorch.strategies import SingleDeviceStrategy
from processes import our_warnings
from torch.utils.data import DataLoader, IterableDataset

import lightning_treeprof as tp


@pytest.mark.parametrize("as_callback", [False, True])
def test_the_callbacks_are_the_users_own(as_callback):
    seen = []

    class Looking(Job):
        def on_train_batch_start(self, *_):
            seen.append(list(self.trainer.callbacks))

    mine = [jobs.Uploader(0), *([tp.TreeProfilerCallback()] if as_callback else [])]
    run = jobs.trainer(None if as_callback else tp.TreeProfiler(), callbacks=list(mine))
    run.fit(Looking(), loader(3))
    assert [*seen, run.callbacks] == [mine] * 4
    assert len(load(".")) == 1


def test_a_hook_can_be_called_on_each_callback():
    class Calling(Job):
        def on_train_epoch_end(self):
            for callback in self.trainer.callbacks:
                callback.on_after_backward(self.trainer, self)

    assert fit(Calling(), callbacks=[jobs.Uploader(0)])[0].complete


def test_an_exception_is_recorded_when_a_callback_fails_on_hearing_of_it():
    class Failing(L.Callback):
        def on_train_epoch_end(self, *_):
            raise KeyError("first")

        def on_exception(self, *_):
            raise ValueError("second")

    with pytest.raises(ValueError, match="second"):
        fit(callbacks=[Failing()])
    assert [report.complete for report in load(".")] == [False]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_batch_end"])
def test_a_second_trainer_in_a_hook_shares_the_profiler(clock, hook, fails):
    class Inner(Job):
        def validation_step(self, batch, batch_idx):
            if fails:
                raise KeyError("mine")

    def validate(_, trainer, *__):
        if trainer.global_step == 8:
            with suppress(KeyError):
                jobs.trainer(trainer.profiler).validate(Inner(), loader(2), verbose=False)

    validating = type("Validating", (L.Callback,), {hook: validate})()
    reports = [r for r in fit(Job(forward={1: 2}), callbacks=[validating], max_epochs=3) if r.stage == "fit"]
    assert [(r.epoch, r.complete, rows(r)[""]["steps"]) for r in reports] == [
        (0, True, 6),
        (1, True, 8),
        (2, True, 8),
    ]
    assert jobs.self_ms(reports[2], tree="sampled") == {"training_step/blocks/1": 2}


def named(report, name, tree):
    return [row for row in report.rows() if row["path"][-1] == name and row["tree"] == tree]


def total_ms(found):
    return sum(row["cpu_ms"] * row["steps"] for row in found)


@pytest.mark.parametrize("options", [{"every_n_steps": 1}, {"every_n_steps": 100}])
@pytest.mark.parametrize("span", ["batch", "epoch"])
def test_a_span_from_one_hook_to_another(clock, span, options):
    hooks = {
        f"on_train_{span}_start": lambda _, trainer, *__: trainer.profiler.start("x"),
        f"on_train_{span}_end": lambda _, trainer, *__: trainer.profiler.stop("x"),
    }
    (report,) = fit(Job(forward={0: 12}), options=options, callbacks=[type("Span", (L.Callback,), hooks)()])
    found = named(report, "x", "thread")
    assert total_ms(found) == pytest.approx(8 * 12)
    assert sum(row["calls"] for row in found) == (8 if span == "batch" else 1)
    assert named(report, "x", "steps") == []


def test_a_span_within_one_hook_is_a_region(clock):
    class Spanning(Job):
        def on_train_batch_start(self, *_):
            self.trainer.profiler.start("x")
            delay(3)
            self.trainer.profiler.stop("x")

    (report,) = fit(Spanning())
    assert jobs.self_ms(report) == {"on_train_batch_start/x": 3}
    assert named(report, "x", "thread") == []


def test_a_stop_with_no_start_warns():
    class Stray(Job):
        def on_train_batch_start(self, *_):
            self.trainer.profiler.stop("stray")

    with pytest.warns(tp.TreeProfWarning, match="stray"):
        (report,) = fit(Stray())
    assert report.complete


def test_a_region_that_is_left_in_a_later_hook_warns_once():
    class Across(Job):
        def on_train_batch_start(self, *_):
            tp.region("across").__enter__()

        def on_train_batch_end(self, *_):
            tp.region("across").__exit__(None, None, None)

    with our_warnings() as messages:
        fit(Across())
    assert ["'across'" in message and "profiler.start" in message for message in messages] == [True]


def test_other_regions_that_have_ended_do_not_warn():
    class Failing(torch.nn.Module):
        def forward(self):
            tp.region("failed").__enter__()
            raise KeyError

    class Sound(Job):
        def on_train_start(self):
            tp.region("before the run").__exit__(None, None, None)

        def on_train_batch_start(self, *_):
            self.trainer.profiler.start("span")

        def on_train_batch_end(self, *_):
            self.trainer.profiler.stop("span")
            try:
                self.failing()
            except KeyError:
                tp.region("failed").__exit__(None, None, None)

    model = Sound()
    model.failing = Failing()
    tp.region("before the run").__enter__()
    with our_warnings() as messages:
        fit(model, options={"every_n_steps": 2})
    assert not messages


class SlowToStart(IterableDataset):
    def __iter__(self):
        delay(50)
        for _ in range(6):
            delay(1)
            yield torch.ones(jobs.WIDTH)


@pytest.mark.parametrize("phase", ["train", "val"])
def test_an_unsized_iterables_first_fetch_is_the_same_row_in_every_epoch(clock, phase):
    slow = DataLoader(SlowToStart())
    train, val = (slow, None) if phase == "train" else (loader(), slow)
    reports = fit(train=train, val=val, options={"warmup_steps": 0}, max_epochs=3)
    assert [jobs.self_ms(report, "between") for report in reports] == [{"loader start-up": 51}] * 3
    assert all(rows(report, phase)["data wait"]["max_ms"] <= 1 for report in reports)


class SlowToIterate:
    def __len__(self):
        return 6

    def __iter__(self):
        delay(50)
        return iter(loader(6, ms=1))


@pytest.mark.parametrize(("stage", "phase"), [("validate", "val"), ("predict", "predict")])
@pytest.mark.parametrize(
    ("source", "workers", "start_up_ms", "waits"),
    [(SlowToStart, 0, 51, 15), (SlowToIterate, 0, 50, 18), (SlowToIterate, 1, 51, 15)],
)
def test_each_of_several_loaders_has_a_start_up(
    clock, no_inspections, stage, phase, source, workers, start_up_ms, waits
):
    loaders = [source() for _ in range(3)]
    for one in loaders:
        one.num_workers = workers
    getattr(jobs.trainer(tp.TreeProfiler(every_n_steps=1)), stage)(Job(), loaders)
    (report,) = jobs.load(".")
    assert jobs.self_ms(report, "between")["loader start-up"] == 3 * start_up_ms
    assert rows(report, phase)[""]["steps"] == rows(report, phase, "sampled")[""]["steps"] == 18
    assert jobs.self_ms(report, phase) == {"data wait": pytest.approx(waits / 18)}


def test_optimizer_steps_where_the_strategy_accumulates(trace):
    class Accumulating(SingleDeviceStrategy):
        """As with DeepSpeed, Lightning calls the optimizer for every batch."""

        handles_gradient_accumulation = True

    capture = tp.Capture(2, 3, unit="optimizer", exit_after=True)
    run = jobs.trainer(tp.TreeProfiler(capture=capture), strategy=Accumulating(), accumulate_grad_batches=2)
    run.fit(Job(), loader())
    assert (run.global_step, run.fit_loop.total_batch_idx + 1) == (3, 6)
    assert len(trace.outline()) == 4, "a start, two batches and a stop"
