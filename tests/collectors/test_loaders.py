"""What the record says of each DataLoader."""

import gc
import inspect
import weakref

import jobs
import pytest
import torch
from torch.utils.data import DataLoader

import lightning_treeprof as tp
from lightning_treeprof._collectors import cgroup
from lightning_treeprof._collectors.workers import cores

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*multi-threaded")


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def loaders(report):
    return report._record.loaders


def test_a_loader_without_workers_has_its_settings_and_times(clock):
    batches = jobs.loader(5, ms=4)
    with tp.profile() as profile:
        for _ in range(2):
            line, _ = here(), list(batches)
    [loader] = loaders(profile.report)
    assert (loader.phase, loader.name, loader.source) == ("train", "Data", line)
    assert (loader.workers, loader.prefetch_factor, loader.batch_size) == (0, None, 2)
    assert (loader.passes, loader.starts, loader.batches) == (2, 0, 10)
    assert (loader.start_ns, loader.wait_ns) == (8e6, 32e6)
    assert loader.cores == cores.usable_cores()
    assert not jobs.rows(profile.report, tree="worker")


def test_a_loader_that_sleeps_uses_little_of_a_core():
    with tp.profile() as profile:
        list(jobs.loader(2, ms=100))
    assert loaders(profile.report)[0].cpu_share < 0.5


@pytest.mark.parametrize("persistent", [False, True])
def test_restarts_are_counted_for_each_phase_and_epoch(persistent):
    options = {"num_workers": 1, "persistent_workers": persistent, "prefetch_factor": 3}
    train, val = (jobs.loader(length, multiprocessing_context="fork", **options) for length in (4, 2))
    reports = jobs.fit(train=train, val=val, options={}, max_epochs=2, val_check_interval=2)
    counts = [[(x.phase, x.passes, x.starts, x.batches) for x in loaders(report)] for report in reports]
    starts = [[1, 1], [0, 0]] if persistent else [[1, 2], [1, 2]]
    assert counts == [[("train", 1, one, 4), ("val", 2, other, 4)] for one, other in starts]
    assert {(x.workers, x.persistent_workers, x.prefetch_factor) for x in loaders(reports[1])} == {
        (1, persistent, 3)
    }


def test_the_source_is_the_line_that_made_it_also_when_lightning_copies_it():
    class Job(jobs.Job):
        def predict_dataloader(self):
            self.line, made = here(), DataLoader(jobs.Data(8), batch_size=2)
            return made

    jobs.trainer(tp.TreeProfiler()).predict(job := Job())
    [loader] = loaders(jobs.load(".")[0])
    assert (loader.phase, loader.source) == ("predict", job.line)


def test_two_loaders_over_one_dataset_keep_their_own_lines():
    data = jobs.Data(4)
    with tp.profile() as profile:
        first, one = here(), DataLoader(data)
        second, other = here(), DataLoader(data, sampler=[1, 0], batch_size=None)
        list(zip(one, other, strict=False))
    assert [(x.name, x.source) for x in loaders(profile.report)] == [("Data", first), ("Data #2", second)]


@pytest.mark.parametrize(("datasets", "passes"), [(1, [100]), (2, [50, 50]), (100, [1] * 7 + [93])])
def test_loaders_made_for_every_step_are_told_apart_by_their_datasets(datasets, passes):
    data = [jobs.Data(1) for _ in range(datasets)]
    with tp.profile() as profile:
        for step in range(100):
            next(iter(DataLoader(data[step % datasets])))
            profile.step()
    assert [loader.passes for loader in loaders(profile.report)] == passes


def test_an_iterator_and_its_workers_end_as_soon_as_it_is_dropped():
    gc.disable()
    try:
        with tp.profile(every_n_steps=1):
            batches = iter(jobs.loader(num_workers=1, multiprocessing_context="fork"))
            next(batches)
            reference = weakref.ref(batches)
            del batches
            assert reference() is None
    finally:
        gc.enable()


def test_a_loader_inside_compiled_code_adds_no_graph():
    def run():
        @torch.compile(backend="eager")
        def total(batches):
            result = torch.zeros(())
            for batch in batches:
                result = result + (batch * 2).sum()
            return next(iter(batches)).sin().sum() + result

        return total(jobs.loader(3)).item()

    run()  # What torch imports on first use counts as frames.
    result, counts = jobs.counts(run)
    with tp.profile():
        profiled_result, profiled_counts = jobs.counts(run)
    assert (profiled_result, profiled_counts) == (result, counts)


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "250000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, limit):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    monkeypatch.setattr(cgroup.os, "sched_getaffinity", lambda _: range(8), raising=False)
    with tp.profile() as profile:
        list(jobs.loader(1))
    assert loaders(profile.report)[0].cores == limit
