import random

import jobs
from jobs import FiveFaults, Job, delay, fit, five_faults, loader


def test_five_planted_faults_come_before_the_trees(clock):
    _, earlier, report = five_faults()
    assert [(f["name"], round(f["ms"], 6), f["evidence"]) for f in report.findings] == [
        ("data wait", 13, ["num_workers=0"]),
        ("blocks.6 forward", 10, ["up from 0.20 ms", "50x its siblings"]),
        ("blocks.2 forward", 8, ["40x its siblings"]),
        ("blocks.4 backward", 6, ["30x its siblings"]),
        ("Uploader.on_train_batch_end", 4, []),
    ]
    text = str(report)
    opening = text.partition("Train, all")[0]
    assert all(name in opening for name in ("data wait", "blocks.6", "blocks.2", "blocks.4", "Uploader"))
    assert "(Block, jobs.py:" in opening
    assert "step 43.6 ms (p95 43.6; epoch 1: 33.8)     46 samples/s" in opening
    assert "─ 0, 1, 3, 5-7 " in str(earlier), "similar siblings fold, and outliers do not"


def test_a_block_that_slows_down_is_named_even_in_short_epochs(clock, monkeypatch):
    monkeypatch.setattr("lightning_treeprof._run.overhead.cost_of_a_call", lambda: 100_000)
    report = fit(FiveFaults(), loader(20), options={}, max_epochs=3)[-1]
    assert report.wall_s < 0.6
    assert (report.findings[0]["name"], report.findings[0]["changed"]) == ("blocks.6 forward", True)


def test_a_healthy_noisy_job_raises_no_alarm(clock, monkeypatch):
    noise = random.Random(0)
    monkeypatch.setattr(jobs, "wait", lambda ms: clock.wait(ms * noise.lognormvariate(0, 0.25)))
    delays = dict.fromkeys(range(6), 3)
    model = Job(blocks=6, forward=delays, backward=delays)
    for report in fit(model, loader(20, ms=5), options={"max_overhead": 1e-9}, max_epochs=15):
        assert not any(finding["changed"] or finding["stands_out"] for finding in report.findings)
        assert "Slow step" not in str(report)


def test_one_unlucky_sample_is_not_a_change(clock):
    class Unlucky(Job):
        def on_train_batch_start(self, batch, index):
            self.blocks[1].forward_ms = 40 if (self.current_epoch, index) == (1, 0) else 2

    model = Unlucky(forward=dict.fromkeys(range(4), 2))
    report = fit(model, loader(50), options={"every_n_steps": 50, "warmup_steps": 0}, max_epochs=2)[1]
    assert report.findings[0]["name"] == "blocks.1 forward"
    assert not any(finding["changed"] or finding["stands_out"] for finding in report.findings)


def test_a_slow_step_is_named_with_its_row(clock):
    class Stalling(Job):
        def on_train_batch_end(self, outputs, batch, index):
            delay(200 if self.global_step == 14 else 1)

    report = fit(Stalling(), loader(ms=5), max_epochs=2)[1]
    assert "Slow step: train step 13 took 205.0 ms; on_train_batch_end took 199.0 ms more" in str(report)


def test_work_that_the_samples_miss_is_still_found(clock, no_inspections):
    class Occasional(Job):
        def training_step(self, batch, batch_idx):
            delay(100 if batch_idx % 10 == 5 else 0)
            return super().training_step(batch, batch_idx)

    (report,) = fit(Occasional(forward={0: 2}), loader(40), options={"every_n_steps": 10, "warmup_steps": 0})
    assert [(f["name"], f["ms"]) for f in report.findings] == [
        ("training_step, on unsampled steps", 10),
        ("blocks.0 forward", 2),
    ]


def test_a_short_epoch_shows_the_latest_tree_with_its_epoch(clock, monkeypatch):
    monkeypatch.setattr("lightning_treeprof._run.overhead.cost_of_a_call", lambda: 1000)
    report = fit(Job(forward={0: 2}), options={"max_overhead": 1e-9}, max_epochs=3)[-1]
    assert not jobs.rows(report, tree="sampled")
    assert "Modules, 3 sampled steps of epoch 0" in str(report)
    assert report.findings[0]["evidence"] == ["in epoch 0"]


def test_the_report_says_when_a_floor_beats_the_budget():
    (report,) = fit(options={"max_overhead": 1e-9})
    assert any("whatever they cost, here 3" in note for note in report.notes)
