"""What other threads do leaves the training thread's report as it is."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import pytest
import torch
from jobs import Job, Net, delay, load, loader, rows, self_ms, train_step
from torch.utils.checkpoint import checkpoint

import lightning_treeprof as tp

PACKAGE = str(Path(tp.__file__).parent)


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class Reader:
    """Has another thread read on every 23rd call into the package, as if Python had switched there."""

    def __init__(self, read):
        self.read, self.calls, self.reads = read, 0, []
        self.pool = ThreadPoolExecutor(1)

    def __call__(self, frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            self.calls += 1
            if self.calls % 23 == 0 and (not self.reads or self.reads[-1].done()):
                done = threading.Event()
                self.reads.append(self.pool.submit(self.read))
                self.reads[-1].add_done_callback(lambda _: done.set())
                done.wait(0.1)  # The reader may be waiting for this thread.

    def check(self):
        self.pool.shutdown()
        assert self.reads
        assert [read.exception() for read in self.reads if read.exception()] == []


def figures(reports):
    keys = ("phase", "tree", "path", "steps", "calls", "cpu_ms")
    return [
        [[row[key] for key in keys] for row in report.rows() if row["kind"] not in ("gc", "profiler")]
        for report in reports
    ]


def loop(folder, period, reading):
    model = Net(2, forward={0: 2}, backward={1: 3})
    with tp.profile(model, dirpath=folder, every_n_steps=period) as prof:
        reader = Reader(lambda: jobs.assert_adds_up(prof.report))
        sys.setprofile(reader if reading else None)
        try:
            for _ in range(2):
                for _ in tp.iter(loader(8, ms=4), "data"):
                    train_step(model)
                    prof.step()
                prof.epoch()
        finally:
            sys.setprofile(None)
    return reader


def fit(folder, period, reading):
    class Read(Job):
        def on_train_start(self):
            sys.setprofile(reader if reading else None)

        def on_train_end(self):
            sys.setprofile(None)

    profiler = tp.TreeProfiler(folder, every_n_steps=period)
    reader = Reader(profiler.summary)
    try:
        jobs.trainer(profiler).fit(Read(2, forward={0: 2}, backward={1: 3}), loader(8, ms=4))
    finally:
        sys.setprofile(None)
    return reader


@pytest.mark.parametrize("run", [loop, fit])
def test_reading_from_another_thread_changes_nothing(clock, run):
    run("unread", 4, reading=False)
    run("read", 4, reading=True).check()
    assert figures(load("read")) == figures(load("unread"))


def test_a_reentrant_backward_in_another_thread_is_not_in_the_main_tree(clock):
    model, other = Net(), Net()

    @tp.func("aside")
    def aside(x):
        return other(x)

    def work():
        x = torch.ones(2, jobs.WIDTH, requires_grad=True)
        checkpoint(aside, x, use_reentrant=True).sum().backward()

    class Waiting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            in_a_thread(work)
            return grad

    with tp.profile(model) as prof:
        in_a_thread(work)
        Waiting.apply(model(torch.ones(2, jobs.WIDTH))).sum().backward()
    jobs.assert_adds_up(prof.report)
    found = [row for row in prof.report.rows() if row["path"][-1].startswith("aside")]
    assert {row["tree"] for row in found} == {"thread"}
    assert sum(row["calls"] for row in found) == 4
    assert not any("recompute" in path for path in rows(prof.report, tree="sampled"))
    assert rows(prof.report)["backward"]["calls"] == 1


def decorated(body):
    tp.func("first")(body)()


def within_a_region(body):
    with tp.region("first"):
        body()


def within_a_fetch(body):
    next(iter(tp.iter((body() for _ in range(1)), "first")))


@pytest.mark.parametrize("annotated", [within_a_region, decorated, within_a_fetch])
def test_a_row_closes_while_another_thread_has_silenced_annotations(clock, annotated):
    silence = tp.global_settings(enabled=False)

    def body():
        delay(1)
        pool.submit(silence.__enter__).result()

    with ThreadPoolExecutor(1) as pool, tp.profile() as prof:
        annotated(body)
        pool.submit(silence.__exit__, None, None, None).result()
        with tp.region("second"):
            delay(2)
    found = self_ms(prof.report)
    assert found.pop("second", None) == 2, found
    assert list(found.values()) == [1]
