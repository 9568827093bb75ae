"""Slow loaders and restarting workers: real ones where a clock can follow them, and built records."""

import threading
import time

import jobs
import pytest
import torch
from jobs import Job, Net, fit, loader
from msgspec.structs import replace
from torch.utils.data import DataLoader
from worker_jobs import Compose

import lightning_treeprof as tp
from lightning_treeprof._collectors.workers import loader as following
from lightning_treeprof._record.model import Loader, Record, Row, Tree
from lightning_treeprof._record.settings import Settings

pytestmark = pytest.mark.usefixtures("delays_are_work")

MS = 1_000_000
BATCHES = 1000


@pytest.fixture
def cores(monkeypatch):
    monkeypatch.setattr(following, "usable_cores", lambda: 16)


def built(step_ms, making_ms, workers, *, gpu_ms=None, ranks=1, start_ms=0, stage="fit", **facts):
    """An epoch whose pace is set by the slowest of its host, its workers and its GPU."""
    phase = "train" if stage == "fit" else stage
    wait_ms = max(0.1, making_ms / workers - step_ms) if workers else making_ms
    step = (
        Row(-1, "step", "root", BATCHES, 0),
        Row(0, "data wait", "data", BATCHES, round(BATCHES * wait_ms * MS), part="data"),
        Row(0, "training_step", "hook", BATCHES, BATCHES * step_ms * MS, part="forward"),
    )
    batch = (
        Row(-1, "Photos", "root", 10, 0),
        Row(0, "fetch", "data", 10, round(2 * making_ms * MS), source="data.py:20"),
        Row(1, "Compose", "module", 10, 0, source="/env/site-packages/transforms.py:5"),
        Row(2, "Blur", "module", 10, 0, source="data.py:31"),
        Row(3, "convolve", "function", 0, round(8 * making_ms * MS), source="/env/site-packages/image.py:9"),
    )
    start_ns = round((start_ms + making_ms) * MS)
    between = Row(-1, "between", "root", 1, 0), Row(0, "loader start-up", "data", 1, start_ns * bool(workers))
    trees = [Tree(phase, "steps", BATCHES, step), Tree("between", "steps", 1, between)]
    trees += [Tree(phase, "worker", 10, batch)] if workers else []
    if gpu_ms:
        columns = {"self_cuda_ns": (0, 0, BATCHES * gpu_ms * MS)}
        trees.append(Tree(phase, "sampled", BATCHES, step, 1, gpu_steps=BATCHES, columns=columns))
    usual = {"persistent_workers": not start_ms, "cores": 16, "starts": int(start_ms > 0), "cpu_share": 1.0}
    followed = Loader(
        phase, "Photos", workers, pin_memory=False, passes=1, batches=BATCHES, start_ns=start_ns,
        wait_ns=round((BATCHES - 1) * wait_ms * MS), source="train.py:7", **usual | facts,
    )  # fmt: skip
    settings = Settings(ranks_on_cores=ranks, torch_threads=1)
    return Record(stage, "run", 1, 0, True, 0.0, tuple(trees), loaders=(followed,), settings=settings)


def found(record, cause="data_loading"):
    report = record if isinstance(record, tp.Report) else tp.Report(record)
    return next((one for one in report.diagnoses if one["cause"] == cause), None)


def test_a_loader_with_no_workers(clock, cores):
    (report,) = fit(Job(1, {0: 20}), loader(40, ms=50), options={})
    (one,) = report.diagnoses
    assert (one["cause"], one["path"]) == ("data_loading", ("step", "data wait"))
    assert one["fix"] == "Try num_workers=4 with persistent_workers=True."
    assert one["gain_pct"] == pytest.approx(100 * 39 * 49 / (40 * 70))


class Blur:
    def __call__(self, x):
        jobs.delay(8)
        return x


class Crop(torch.nn.Module):
    def forward(self, x):
        jobs.delay(2)
        return x + torch.rand(())


class Augmented(jobs.Data):
    transform = Compose([Crop(), Blur(), torch.neg])

    def __getitem__(self, index):
        return self.transform(super().__getitem__(index))


def test_transforms_are_named_without_workers_and_training_is_unchanged(clock, cores):
    before = Blur.__call__, list(Augmented.transform.transforms), torch.nn.Module._call_impl
    (report,) = jobs.assert_same_training(lambda: Job(1, {0: 10}), {}, train=DataLoader(Augmented(60), 2))
    assert found(report)["evidence"].endswith("20.0 ms to make, 80% of it in Blur.")
    assert found(report)["source"] == f"{__file__}:{Blur.__call__.__code__.co_firstlineno}"
    assert (Blur.__call__, Augmented.transform.transforms, torch.nn.Module._call_impl) == before


def test_timing_transforms_recompiles_nothing(clock):
    def run():
        model = torch.compile(torch.nn.Sequential(torch.nn.Linear(jobs.WIDTH, 1)), backend="eager")
        with tp.profile() as prof:
            for batch in DataLoader(Augmented(24), 2):
                model(batch)
                prof.step()
        return prof.report

    report, counts = jobs.counts(run)
    assert "Blur" in found(report)["evidence"]
    assert counts["graphs"] == 1


def test_a_datasets_error_arrives_whichever_batch_it_is_in(clock):
    call = Blur.__call__
    for batches in range(3, 10):
        with pytest.raises(IndexError), tp.profile() as prof:
            for _ in DataLoader(Augmented(2 * batches), 2, sampler=range(99)):
                prof.step()
        assert Blur.__call__ is call


def test_one_of_several_loaders_is_named(clock, cores):
    class Paired(Job):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[0], batch_idx)

    (report,) = fit(Paired(1, {0: 20}), [loader(20), DataLoader(Augmented(40), 2)], options={})
    assert found(report)["title"] == "Steps wait 20.0 ms a batch for the train loader Augmented"


def test_a_plain_loop_and_a_test_run(clock, cores):
    model = Net(1, {0: 20})
    with tp.profile(model) as prof:
        for batch in loader(40, ms=50):
            model(batch)
            prof.step()
    assert "num_workers=4" in found(prof.report)["fix"]
    jobs.trainer(tp.TreeProfiler(".")).test(Job(1, {0: 20}), loader(40, ms=50), verbose=False)
    assert found(*tp.load("."))["fix"] == "Try num_workers=4."


def test_batches_that_come_from_no_dataloader(clock):
    def read():
        for _ in range(20):
            jobs.delay(30)
            yield

    with tp.profile() as prof:
        for _ in tp.iter(read(), "shards"):
            jobs.delay(10)
            prof.step()
    assert found(prof.report)["gain_pct"] == pytest.approx(75)


def test_a_thread_that_fetches_ahead_keeps_no_step_waiting(clock, cores):
    with tp.profile() as prof:
        fetching = threading.Thread(target=list, args=(loader(20, ms=20),))
        fetching.start()
        fetching.join()
        for _ in range(20):
            jobs.delay(20)
            prof.step()
    assert found(prof.report) is None


def test_the_costliest_transform_is_named():
    one = found(built(10, 60, 2))
    assert one["evidence"] == "With 2 workers, a batch takes 60.0 ms to make, 80% of it in Blur."
    assert (one["source"], one["fix"]) == ("data.py:31", "Try num_workers=8.")
    assert one["gain_pct"] == pytest.approx(100 * (1 - 11 / 30), abs=1)


def test_workers_fit_the_cores_of_a_rank_and_gain_only_what_those_allow():
    one = found(built(10, 120, 2, ranks=4))
    assert one["fix"] == "Try num_workers=4, for 16 cores and 4 ranks."
    assert one["gain_pct"] == pytest.approx(100 * (1 - 131 / 4 / 60), abs=1)


def test_with_no_core_free_the_fix_is_the_transform_unless_workers_only_wait():
    assert "move Blur out of the loader" in found(built(10, 120, 4, cores=4))["fix"]
    assert "num_workers=15, since they mostly wait" in found(built(10, 120, 4, cores=4, cpu_share=0.1))["fix"]


def test_a_faster_loader_gains_only_until_the_gpu_sets_the_pace():
    one = found(built(5, 45, 0, gpu_ms=40))
    assert one["gain_pct"] == pytest.approx(20, abs=1.5)
    assert "num_workers=2" in one["fix"]
    assert "the GPU hides 78% of the wait" in one["evidence"]
    assert found(built(5, 30, 0, gpu_ms=35)) is None


@pytest.mark.parametrize("record", [built(20, 30, 2), built(2, 1, 0), built(20, 30, 2, start_ms=200)])
def test_a_loader_that_keeps_up_is_healthy(record):
    assert tp.Report(record).diagnoses == []


def with_quick_batches(wait_ms, shortest_ms):
    """Its one worker's timed batches take 0.2 ms."""
    steps, between, _ = (record := built(20, 20 + wait_ms, 1)).trees
    root, wait, hook = steps.rows
    steps = replace(steps, rows=(root, replace(wait, min_ns=shortest_ms * MS), hook))
    return replace(record, trees=(steps, between, built(20, 0.2, 1).trees[2]))


def test_a_wait_that_the_timed_batches_do_not_explain():
    assert found(with_quick_batches(6, 1)) is None
    assert (
        "0.20 ms to make, and the wait is for receiving it" in found(with_quick_batches(30, 25))["evidence"]
    )
    assert "timed batches took only 0.20 ms" in found(with_quick_batches(30, 1))["evidence"]


def test_a_record_without_loaders_has_its_rows():
    old = replace(built(10, 60, 2, start_ms=9000), loaders=(), workers=2, settings=Settings())
    assert "num_workers=7" in found(old)["fix"]
    assert found(old, "worker_startup")["gain_pct"] == pytest.approx(23, abs=1)


def test_a_loader_that_is_made_again_has_new_workers():
    one = found(built(2, 1, 2, start_ms=2000, persistent_workers=True), "worker_startup")
    assert one["fix"].startswith("Make the loader once")
    assert one["source"] == "train.py:7"


def test_waiting_for_the_last_worker_to_start_is_no_slow_loading():
    record = built(2, 1, 4, start_ms=1000)
    steps, *others = record.trees
    root, wait, hook = steps.rows
    steps = replace(steps, rows=(root, replace(wait, self_ns=wait.self_ns + 4000 * MS), hook))
    late = replace(record.loaders[0], wait_ns=4100 * MS, late_start_ns=4000 * MS)
    (one,) = tp.Report(replace(record, trees=(steps, *others), loaders=(late,))).diagnoses
    assert (one["cause"], one["gain_pct"]) == ("worker_startup", pytest.approx(100 * 5 / 7.1, abs=0.1))


def test_a_single_pass_cannot_keep_its_workers():
    assert found(built(2, 1, 2, start_ms=5000, stage="test"), "worker_startup")["fix"] == "Try num_workers=0."
    assert found(built(2, 20, 8, start_ms=5000, stage="test"), "worker_startup") is None


def connect(worker):
    time.sleep(0.4)


def test_start_up_that_is_most_of_the_epoch_comes_first():
    def last_epoch(**options):
        train = loader(4, num_workers=1, worker_init_fn=connect, **options)
        return fit(Job(1), train, options={}, max_epochs=2)[-1]

    first = last_epoch().diagnoses[0]
    assert (first["cause"], first["fix"]) == ("worker_startup", "Try persistent_workers=True.")
    assert first["path"] == ("between", "loader start-up")
    assert found(last_epoch(persistent_workers=True), "worker_startup") is None
