"""A few sampled steps never outweigh what every step shows."""

import random

import jobs
import pytest
from jobs import Job, delay, fit, loader

import lightning_treeprof as tp
from lightning_treeprof._analysis.diagnoses import ranking
from lightning_treeprof._record.model import Record, Row, Tree

RARELY = {"every_n_steps": 40, "warmup_steps": 0}


class SlowForAWhile(Job):
    def __init__(self):
        super().__init__(forward=dict.fromkeys(range(4), 0.6))

    def on_train_epoch_start(self):
        self.blocks[2].forward_ms = 18 if self.current_epoch == 1 else 0.6


def test_an_old_sample_of_a_module_that_is_fast_again_is_not_todays(clock):
    report = fit(SlowForAWhile(), options={"every_n_steps": 15, "warmup_steps": 0}, max_epochs=3)[-1]
    assert not jobs.rows(report, tree="sampled")
    assert [(f["name"], f["ms"]) for f in report.findings] == [("training_step", pytest.approx(2.4))]
    assert "not typical: they are of a 19.8 ms step, and this epoch's take 2.40 ms" in str(report)
    assert report.diagnoses == []


def test_steps_that_become_far_faster_are_sampled_anew(clock, monkeypatch):
    monkeypatch.setattr("lightning_treeprof._run.overhead.cost_of_a_call", lambda: 100_000)
    reports = fit(SlowForAWhile(), loader(40), options={}, max_epochs=4)
    assert [bool(jobs.rows(report, tree="sampled")) for report in reports] == [True, True, True, False]
    assert [f["ms"] for f in reports[-1].findings] == pytest.approx([0.6] * 4)
    assert "Where the time goes (sampled in epoch 2)" in str(reports[-1])


def test_a_pause_in_a_sample_does_not_outweigh_its_parent(clock):
    class Paused(Job):
        def on_train_batch_start(self, batch, index):
            self.blocks[0].backward_ms = 5.8 if index == 0 else 0.2

    (report,) = fit(Paused(backward=dict.fromkeys(range(4), 0.2)), loader(40), options=RARELY)
    assert jobs.rows(report, tree="sampled")["backward/blocks/0"]["cpu_ms"] == pytest.approx(5.8)
    assert sum(f["ms"] for f in report.findings) == pytest.approx(jobs.rows(report)["backward"]["cpu_ms"])
    assert sum(f["pct"] for f in report.findings) == pytest.approx(100)


def test_a_busy_machine_makes_no_module_look_new(clock, monkeypatch):
    """Another process takes the core for 4 ms now and then, and more often in some epochs."""
    noise, chance = random.Random(0), [0.0]
    monkeypatch.setattr(jobs, "wait", lambda ms: clock.wait(ms + 4 * (noise.random() < chance[0])))

    class Disturbed(Job):
        def on_train_epoch_start(self):
            chance[0] = noise.choice([0, 0.05, 0.15])

    delays = dict.fromkeys(range(4), 0.3)
    reports = fit(
        Disturbed(forward=delays, backward=delays),
        loader(20),
        options={**RARELY, "every_n_steps": 20},
        max_epochs=25,
    )
    findings = [finding for report in reports for finding in report.findings]
    assert any(finding["ms"] > 1 for finding in findings), "some samples are hit"
    assert not any(finding["changed"] or finding["stands_out"] for finding in findings)
    assert all(sum(finding["pct"] for finding in report.findings) <= 100.001 for report in reports)


def test_gpu_times_never_outweigh_the_epoch():
    """Another process took the GPU for 30 ms of the one held step."""
    layers = [Row(0, str(n), "module", 1, 10**5, direction="forward", module=str(n)) for n in range(4)]
    gpu_ns = {"self_cuda_ns": (0, 5 * 10**6, 35 * 10**6, 5 * 10**6, 5 * 10**6)}
    trees = (
        Tree("train", "steps", 50, (Row(-1, "step", "root", 50, 10**9),)),
        Tree("train", "sampled", 1, (Row(-1, "step", "root", 1, 0), *layers), gpu_steps=1, columns=gpu_ns),
    )
    report = tp.Report(Record("loop", "run", 0, 0, True, 0.0, trees, device="a GPU"))
    assert sum(f["ms"] for f in report.findings) == pytest.approx(20)
    assert sum(f["pct"] for f in report.findings) == pytest.approx(100)
    assert not any(f["stands_out"] for f in report.findings)
    assert "not typical: they are of a 50.0 ms step" in str(report)


def test_a_row_that_grew_is_not_called_new(clock):
    class Growing(Job):
        def on_train_batch_end(self, *_):
            delay(9.2 * (1 + self.current_epoch))

    assert fit(Growing(), max_epochs=2)[-1].findings[0]["evidence"] == ["up from 9.20 ms"]


def test_a_fault_in_one_rule_costs_only_its_diagnoses(clock, monkeypatch, lenient):
    def broken(metrics):
        yield 1 / 0

    def slow_job():
        return fit(train=loader(60, ms=50), callbacks=[jobs.Uploader(50)])[-1]

    expected = slow_job().diagnoses
    monkeypatch.setattr(ranking, "RULES", (broken, *ranking.RULES))
    report = slow_job()
    assert report.diagnoses == expected != []
    assert "failed, and found nothing (ZeroDivisionError" in report.notes[-1]
    assert "ZeroDivisionError" in str(report)
