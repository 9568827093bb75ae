"""Where reports go, and a store that is slow."""

import os
import threading
from pathlib import Path

import fsspec
import jobs
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from jobs import Job, load, loader
from lightning.pytorch.loggers import CSVLogger, Logger

import lightning_treeprof as tp


class Tracker(Logger):
    """As W&B's logger, it has one folder for all runs and a version for each."""

    save_dir, name = ".", "project"

    def __init__(self, version):
        super().__init__()
        self._version = version

    @property
    def version(self):
        return self._version

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, params):
        pass


class MLFlowLogger(Tracker):
    save_dir, name = "./mlruns", "1"


def folders(pattern="*.jsonl"):
    return {path.parent for path in Path().rglob(pattern)}


@pytest.mark.parametrize("as_callback", [False, True])
@pytest.mark.parametrize("logger", [Tracker, MLFlowLogger])
def test_each_run_of_a_sweep_has_its_own_folder(logger, as_callback):
    for version in ("a1b2", "c3d4"):
        ours = {"callbacks": [tp.TreeProfilerCallback()]} if as_callback else {"profiler": tp.TreeProfiler()}
        jobs.trainer(logger=logger(version), **ours).fit(Job(), loader(3))
    assert list(Path().glob("mlruns/*")) == []
    assert [len(load(folder)) for folder in folders()] == [1, 1]


def test_a_folder_in_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with tp.profile(dirpath="~/runs") as prof:
        prof.step()
    assert folders("*.*") == folders("events.*") == {Path("home/runs")}


@pytest.mark.parametrize("started", [False, True])
def test_a_loop_that_changes_directory(tmp_path, started):
    Path("elsewhere").mkdir()
    with tp.profile(dirpath="out") as prof:
        if started:
            prof.step()
            prof.epoch()
        os.chdir("elsewhere")
        prof.step()
    os.chdir(tmp_path)
    assert folders("*.*") == folders("events.*") == {Path("out")}
    assert len(jobs.events("out").Scalars("treeprof/overhead_pct")) == 1 + started


def test_the_summary_names_the_folder_after_a_change_of_directory(tmp_path):
    class Moving(Job):
        def on_train_epoch_start(self):
            os.chdir(tmp_path / "elsewhere")

    Path("elsewhere").mkdir()
    profiler = tp.TreeProfiler("out")
    jobs.trainer(profiler).fit(Moving(), loader(3))
    assert len(load(tmp_path / "out")) == 1
    assert Path(profiler.summary().rpartition("Reports: ")[2].strip()).resolve() == tmp_path / "out"


def test_dirpath_follows_each_trainers_folder(tmp_path):
    profiler = tp.TreeProfiler()
    for version in range(2):
        jobs.trainer(profiler, logger=CSVLogger(".")).fit(Job(), loader(3))
        assert profiler.dirpath is not None
        assert Path(profiler.dirpath).resolve() == tmp_path / f"lightning_logs/version_{version}/treeprof"
        assert len(load(profiler.dirpath)) == 1


def test_a_given_dirpath_stays(tmp_path):
    profiler = tp.TreeProfiler("mine")
    for _ in range(2):
        jobs.trainer(profiler, logger=CSVLogger(".")).fit(Job(), loader(3))
    assert Path(profiler.dirpath).resolve() == tmp_path / "mine"
    assert len(load("mine")) == 2


@pytest.fixture
def store():
    class Held(MemoryFileSystem):
        """Writes wait for `released`. One that would wait for ever is noted instead."""

        protocol, cachable = "held", False
        released, stalled = threading.Event(), threading.Event()

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("held://"))

        def _open(self, path, mode="rb", **options):
            patience = 0 if threading.current_thread() is threading.main_thread() else 30
            if "r" not in mode and not self.released.wait(patience):
                self.stalled.set()
                self.released.set()
            return super()._open(path, mode, **options)

    Held.store, Held.pseudo_dirs = {}, [""]
    fsspec.register_implementation("held", Held, clobber=True)
    yield Held
    Held.released.set()


def test_a_store_that_blocks_does_not_hold_up_a_fit(store):
    class Releasing(Job):
        def on_train_batch_end(self, *_):
            if self.global_step == 12:
                store.released.set()

    jobs.trainer(tp.TreeProfiler("held://runs", report_every=3), max_epochs=3).fit(Releasing(), loader(4))
    assert not store.stalled.is_set()
    assert [(r.epoch, r.complete) for r in load("held://runs")] == [(0, True), (1, True), (2, True)]


def test_a_store_that_blocks_does_not_hold_up_a_plain_loop(store):
    with tp.profile(dirpath="held://runs") as prof:
        for _ in range(3):
            prof.step()
            prof.epoch()
        store.released.set()
    assert not store.stalled.is_set()
    assert [report.epoch for report in load("held://runs")] == [0, 1, 2]
