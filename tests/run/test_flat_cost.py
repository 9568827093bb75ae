"""A step costs the same late in a run as early. Work is counted, not timed."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import pytest
import torch
from jobs import Job, fit, loader, rows
from torch import nn

import lightning_treeprof as tp

PACKAGE = str(Path(tp.__file__).parent)


def lines_run(step, count):
    lines = 0

    def tracer(frame, event, _):
        nonlocal lines
        lines += 1
        return tracer if frame.f_code.co_filename.startswith(PACKAGE) else None

    previous = sys.gettrace()
    gc.collect()
    sys.settrace(tracer)
    try:
        for _ in range(count):
            step()
    finally:
        sys.settrace(previous)
    return lines


def assert_flat(step):
    for _ in range(40):
        step()
    early = lines_run(step, 20)
    for _ in range(300):
        step()
    assert lines_run(step, 20) < 1.5 * early


def assert_bounded(report):
    assert max(len(row["path"]) for row in report.rows()) < 30
    assert len(rows(report)) < 200
    assert any("never left" in note for note in report.notes), report.notes


@pytest.mark.parametrize("period", [1, 10])
def test_a_region_that_is_never_left(clock, period):
    def step():
        tp.region("leak").__enter__()
        prof.step()

    with tp.profile(every_n_steps=period) as prof:
        assert_flat(step)
    jobs.assert_adds_up(prof.report)
    assert_bounded(prof.report)


def test_a_region_that_is_never_left_in_another_thread(clock):
    def leak():
        tp.region("leak").__enter__()
        with tp.region("work"):
            jobs.delay(1)

    def step():
        pool.submit(leak).result()
        prof.step()

    with ThreadPoolExecutor(1) as pool, tp.profile() as prof:
        for _ in range(300):
            step()
    found = [row for row in prof.report.rows() if row["tree"] == "thread"]
    assert sum(row["self_cpu_ms"] * row["steps"] for row in found) >= 299.99
    assert max(len(row["path"]) for row in found) < 30


def test_a_span_that_is_never_stopped(clock):
    class Leaking(Job):
        def on_train_batch_start(self, *_):
            self.trainer.profiler.start("leak")

    (report,) = fit(Leaking(1), loader(100))
    assert max(len(row["path"]) for row in report.rows()) < 30
    assert len(report.rows()) < 200


def test_a_new_module_kept_each_step_with_no_model(clock):
    kept = []

    def step():
        kept.append(nn.Sequential(nn.Identity()))
        kept[-1](torch.ones(1))
        prof.step()

    with tp.profile(every_n_steps=1) as prof:
        assert_flat(step)
    jobs.assert_adds_up(prof.report)
