"""Ranks that differ, and what a strategy looks like from outside."""

import os
from datetime import timedelta
from pathlib import Path

import jobs
import pytest
import torch
from jobs import load, loader
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only
from processes import on_two_ranks, our_warnings

import lightning_treeprof as tp
from lightning_treeprof._events.active import active

COLLECTIVES = ("reduce", "barrier", "broadcast", "all_gather")


class Logging(jobs.Job):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, sync_dist=True)
        return loss

    def test_step(self, batch, batch_idx):
        self.log("score", self(batch).mean(), sync_dist=True)


def ddp(profiler=None, **options):
    rank_zero_only.rank = int(os.environ["RANK"])  # Lightning reads it on import.
    strategy = DDPStrategy(timeout=timedelta(seconds=30))
    return jobs.trainer(profiler, strategy=strategy, devices=2, **options)


def run_twice(stage):
    run, model = ddp(tp.TreeProfiler()), Logging()
    for epochs in (1, 2):
        run.fit_loop.max_epochs = epochs
        getattr(run, stage)(model, loader())


@pytest.mark.parametrize("stage", ["fit", "test"])
def test_one_trainer_logs_in_two_runs(stage):
    on_two_ranks(run_twice, stage)
    reports = load(".")
    assert [report.rank for report in reports] == [0, 1, 0, 1]
    assert len({report.run_id for report in reports}) == 2


def fit_through_a_fault():
    class Sabotaged(Logging):
        def on_train_batch_end(self, *_):
            if self.global_step == 2 and self.global_rank == 1:
                active.here().tree = None

    del os.environ["TREEPROF_STRICT"]
    run = ddp(tp.TreeProfiler(every_n_steps=1), max_epochs=2)
    with our_warnings() as messages:
        run.fit(Sabotaged(), loader())
    return run.global_step, len(messages)


def test_a_fault_on_one_rank_in_mid_run():
    assert on_two_ranks(fit_through_a_fault) == [(8, 0), (8, 1)]


def graphs_of_a_step_that_gathers(profiled):
    class Gathering(jobs.Job):
        def training_step(self, batch, batch_idx):
            loss = self(batch).sum()
            return loss + 0 * self.all_gather(loss.detach()[None]).sum()

    def train():
        model = Gathering()
        model.training_step = torch.compile(model.training_step, backend="eager")
        ddp(tp.TreeProfiler(every_n_steps=2) if profiled else None).fit(model, loader())

    return jobs.counts(train)[1]


def test_a_compiled_step_that_calls_a_collective_has_the_same_graphs():
    assert on_two_ranks(graphs_of_a_step_that_gathers, True) == on_two_ranks(
        graphs_of_a_step_that_gathers, False
    )


def collectives_that_differ():
    def look():
        seen.append({name: getattr(run.strategy, name) for name in COLLECTIVES})
        assert not set(COLLECTIVES) & set(vars(run.strategy))

    class Looking(jobs.Job):
        def on_train_batch_start(self, *_):
            look()

    run, seen = ddp(tp.TreeProfiler(every_n_steps=2)), []
    look()
    for epochs in (1, 2):
        run.fit_loop.max_epochs = epochs
        run.fit(Looking(), loader())
        look()
    return [name for name in COLLECTIVES if any(methods[name] != seen[0][name] for methods in seen)]


def test_a_strategys_methods_compare_equal_before_during_and_after():
    assert on_two_ranks(collectives_that_differ) == [[], []]


def fit_with_callback(ranks, switched_off):
    rank = int(os.environ["RANK"])
    if rank in switched_off:
        os.environ["TREEPROF"] = "0"
    callbacks = [tp.TreeProfilerCallback()] if rank in ranks else []
    run = ddp(callbacks=callbacks, logger=CSVLogger("."))
    run.fit(Logging(), loader())
    run.strategy.barrier()  # The store lives in rank 0.
    return run.global_step


@pytest.mark.parametrize(
    ("ranks", "switched_off", "profiled"),
    [([0], [], [0]), ([1], [], [1]), ([0, 1], [0], [1]), ([0, 1], [], [0, 1])],
    ids=["rank 0", "rank 1", "rank 0 switched off", "both"],
)
def test_the_callback_on_some_ranks(ranks, switched_off, profiled):
    Path("lightning_logs/version_0").mkdir(parents=True)
    assert on_two_ranks(fit_with_callback, ranks, switched_off) == [4, 4]
    reports = load(".")
    assert [report.rank for report in reports] == profiled
    assert {path.parent for path in Path().rglob("*.jsonl")} == {Path("lightning_logs/version_1/treeprof")}
    if 0 in profiled:
        assert ("Missing: rank 1." in str(reports[0])) == (1 not in profiled)


def fit_with_one_rank_late():
    run, model = ddp(tp.TreeProfiler()), jobs.Job()
    if os.environ["RANK"] == "1":
        os.environ["TREEPROF"] = "0"
    run.fit(model, loader())
    os.environ.pop("TREEPROF", None)
    run.test(model, loader())
    return run.global_step


def test_a_rank_that_is_switched_off_for_one_run():
    assert on_two_ranks(fit_with_one_rank_late) == [4, 4]
    reports = load(".")
    assert [(report.stage, report.rank) for report in reports] == [("fit", 0), ("test", 0), ("test", 1)]
    assert ["Missing: rank 1." in str(report) for report in reports[:2]] == [True, False]


def fit_thrice(first_on):
    for name in ("first", "second", "third"):
        is_on = name != "first" or os.environ["RANK"] == str(first_on)
        run = ddp(callbacks=[tp.TreeProfilerCallback()] * is_on, default_root_dir=name)
        run.fit(jobs.Job(), loader())
    run.strategy.barrier()


@pytest.mark.parametrize("first_on", [0, 1])
def test_runs_on_all_ranks_after_a_run_on_one(first_on):
    on_two_ranks(fit_thrice, first_on)
    runs = [load(name) for name in ("first", "second", "third")]
    assert [sorted(report.rank for report in run) for run in runs] == [[first_on], [0, 1], [0, 1]]
    assert [len({report.run_id for report in run}) for run in runs] == [1, 1, 1]
    assert len({run[0].run_id for run in runs}) == 3
