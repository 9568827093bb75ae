"""Causes inside the step: Python, one module, debugging aids, pauses, stalls, growth and busy cores."""

import gc
import os
import random
import subprocess
import sys
import time
import traceback

import jobs
import pytest
import torch
from jobs import Job, delay, fit, load, loader
from msgspec.structs import replace
from pytest import approx
from torch import nn

import lightning_treeprof as tp
from lightning_treeprof._analysis.stalls import period_of
from lightning_treeprof._collectors import cgroup, cpu
from lightning_treeprof._record.model import CallSite, SlowStep


class Planted(Job):
    """Its layers take 10 ms a step, half in forward and half in backward. `extra` gets the step's number."""

    def __init__(self, extra=lambda step: None):
        super().__init__(blocks=5, forward=dict.fromkeys(range(5), 1), backward=dict.fromkeys(range(5), 1))
        self.extra = extra

    def training_step(self, batch, batch_idx):
        self.extra(self.global_step)
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)  # Anomaly mode would stop a run that diverged.


def last(model, steps=16, **options):
    """The clock makes samples free, so without a limit every step would be one."""
    return fit(model, loader(steps), options={"every_n_steps": 6}, **options)[-1]


def loop(body, steps=100, epochs=1):
    with tp.profile(dirpath="out") as prof:
        for epoch in range(epochs):
            for index in range(steps):
                body(epoch * steps + index)
                prof.step()
            prof.epoch()
    return load("out")


def regions(**ms):
    for name, amount in ms.items():
        with tp.region(name):
            delay(amount)


def causes(report):
    return [diagnosis["cause"] for diagnosis in report.diagnoses]


def only(report, cause):
    assert causes(report) == [cause], str(report)
    return report.diagnoses[0]


def text(report):
    return " ".join(str(report).split())


def source(function, lines=0):
    return f"{__file__}:{function.__code__.co_firstlineno + lines}"


def changed(report, **fields):
    return type(report)(replace(report._record, **fields))


def test_a_function_of_the_users_is_named_with_its_gain(clock_with_functions):
    def tokenize(step):
        clock_with_functions.ns += 10_000_000

    found = only(last(Planted(tokenize), 30, max_epochs=2), "python_code")
    assert (found["source"], found["path"][-1]) == (source(tokenize), "tokenize")
    assert found["gain_pct"] == approx(50, abs=5)


def test_a_function_that_computes_is_no_fault(clock_with_functions):
    def similarity(step):
        torch.ones(400, 400) @ torch.ones(400, 400)
        clock_with_functions.ns += 10_000_000

    assert not causes(last(Planted(similarity), 20))


def test_sorting_is_computing_too():
    values = torch.rand(100_000)

    def rank(step):
        values.sort()

    assert "python_code" not in causes(last(Planted(rank), 24))


def test_one_disturbed_timing_is_not_a_slow_function(clock_with_functions):
    def log(step):
        clock_with_functions.ns += 100_000_000 if sys.getprofile() else 600_000

    assert not causes(last(Planted(log), 30))


def test_the_same_waste_in_every_block_is_summed(clock):
    report = last(Job(blocks=8, forward=dict.fromkeys(range(8), 2)), max_epochs=2)
    found = only(report, "python_code")
    assert "Block.forward" in found["title"]
    assert "16.0 ms a step" in found["evidence"]


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_module_far_slower_than_its_siblings(clock, direction):
    model = Planted()
    setattr(model.blocks[3], f"{direction}_ms", 11)
    found = only(last(model, max_epochs=2), "slow_module")
    assert found["path"][-2:] == ("blocks", "3")
    assert direction in found["evidence"]
    assert found["gain_pct"] == approx(50, abs=5)


def test_a_larger_layer_is_not_a_slow_one(clock):
    model = Planted()
    model.drop = nn.Sequential(*map(nn.Linear, (8, 8, 8, 512, 512), (8, 8, 512, 512, 8)))
    for layer in model.drop:
        layer.register_forward_hook(lambda layer, *_: delay(layer.weight.numel() / 20_000))
    assert not causes(last(model))


@pytest.fixture
def slow_stacks(clock, monkeypatch):
    """Each stack that anomaly mode notes takes 2 ms."""
    stack = traceback.extract_stack
    monkeypatch.setattr(traceback, "extract_stack", lambda: delay(2) or stack(sys._getframe(1), limit=3))


def test_anomaly_mode_is_blamed_and_no_layer(slow_stacks):
    report = last(Planted(), 20, max_epochs=2, detect_anomaly=True)
    assert only(report, "anomaly_mode")["gain_pct"] == approx(100 * (1 - 0.2 / report.wall_s), abs=5)
    assert "its siblings" not in str(report)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_around_part_of_a_step_keeps_its_tracebacks(slow_stacks):
    model, stacks = jobs.Net(), []

    def body(step):
        with torch.autograd.detect_anomaly():
            loss = model(torch.ones(2, jobs.WIDTH)).sum()
            stacks.append(loss.grad_fn.metadata["traceback_"][-1])
            loss.backward()

    only(loop(body, 20)[-1], "anomaly_mode")
    assert len(set(stacks[2:])) == 1  # Warm-up counts operators, which takes frames of its own.


def test_launch_blocking_means_nothing_without_a_gpu(clock, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    assert not causes(last(Planted(), 12))


class Cycle:
    """Collecting it takes 30 ms."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        delay(30)


def test_a_forced_collection_names_its_caller(clock_with_functions):
    def tidy(step):
        Cycle()
        gc.collect()

    found = only(last(Planted(tidy), 20, max_epochs=2), "garbage_collection")
    assert found["source"] == source(tidy, 2)
    assert found["gain_pct"] == approx(75, abs=5)


@pytest.mark.parametrize(("steps", "expected"), [({50}, []), (set(range(5, 100, 7)), ["garbage_collection"])])
def test_collections_that_nobody_asked_for_must_recur(clock, steps, expected):
    def body(step):
        if step in steps:
            for _ in range(5):
                Cycle()
            [[] for _ in range(5_000)]
        delay(1)

    (report,) = loop(body)
    assert causes(report) == expected
    assert all("gc.freeze()" in found["fix"] for found in report.diagnoses)


def test_every_20th_step_is_slow(monkeypatch):
    """In real time, which the thread that names the function needs."""
    monkeypatch.setattr(cpu, "thread_times", lambda thread: None)

    def upload(step):
        if step % 20 == 9:
            time.sleep(0.15)

    (report,) = loop(lambda step: (time.sleep(0.002), upload(step)))
    found = next(found for found in report.diagnoses if found["cause"] == "periodic_stall")
    assert (found["title"], found["source"]) == ("Every 20th step stalls in upload", source(upload))
    assert "Slow steps: every 20th step" in text(report)
    assert "in upload (test_steps.py" in text(report)


def test_a_stall_has_its_count_period_and_gain(clock):
    report = last(Planted(lambda step: delay(200 * (step % 20 == 19))), 102)
    found = only(report, "periodic_stall")
    assert found["evidence"] == "5 of 100 train steps each took 200 ms more than usual in training_step."
    assert found["gain_pct"] == approx(50, abs=5)
    assert "Slow steps: every 20th step, 5 of 100 in train; training_step took 200.0 ms more" in text(report)
    assert "Slow step:" not in text(report)


def test_three_stalls_count_with_an_epochs_first_step_and_among_lesser_ones(clock):
    lesser = 65, 77, 78, 91
    _, report = loop(lambda step: regions(work=10 + 120 * (step % 20 == 0) + 15 * (step in lesser)), 60, 2)
    assert only(report, "periodic_stall")["evidence"].startswith("3 of 60 train steps each took 1")


def test_slow_steps_with_no_period_are_counted(clock):
    (report,) = loop(lambda step: regions(work=10, fetch=100 * (step in (11, 18, 47, 60, 93))))
    assert "periodic_stall" not in causes(report)
    assert text(report).count("Slow step") == 1
    assert "It was slow on 5 steps, with no period." in text(report)


def test_accumulation_is_no_stall(clock):
    class Adam(torch.optim.SGD):
        def step(self, closure):
            closure()
            delay(60)

    model = Planted()
    model.configure_optimizers = lambda: Adam(model.parameters())
    report = last(model, 36, accumulate_grad_batches=6)
    assert not causes(report)
    assert "Slow steps" not in text(report)


def test_periods_are_found_among_noise_and_not_in_it():
    draw = random.Random(0)
    noise = [draw.sample(range(200), draw.randint(3, 60)) for _ in range(300)]
    assert sum(period_of(steps, 200) is not None for steps in noise) <= 2
    for period in (2, 7, 20, 50):
        assert period_of([*range(3, 200, period), *draw.sample(range(200), 2)], 200).steps == period
    assert str(period_of([100, 203, 299, 404, 500], 600)) == "about every 100th step"


def test_a_slow_step_blames_the_row_that_was_slow(clock):
    """Slower steps once raised the mean that it was held against."""
    (report,) = loop(lambda step: regions(transfer=1, work={10: 3000, 13: 50}.get(step, 5)), 20)
    assert "step 13 took 51.0 ms; work took 45.0 ms more than usual" in text(report)
    old = changed(report, slow_steps=(SlowStep("train", 13, 51_000_000, "transfer", -16_000),))
    assert "Slow step: train step 13 took 51.0 ms." in text(old)


def test_a_step_that_grows_over_25_epochs(clock):
    model = Planted(lambda step: delay(step * 13 / 100))
    reports = fit(model, loader(4), options={"every_n_steps": 10}, max_epochs=25)
    assert not causes(reports[1])
    found = only(reports[-1], "growing_step")
    assert found["path"] == ("step", "training_step")
    assert "from 10.7 to 22.6 ms since step 2, in epoch 0" in found["evidence"]
    assert found["gain_pct"] == approx(56, abs=5)
    assert len(reports[-1]._record.trend.steps) <= 24


def test_a_shift_within_an_epoch(clock):
    (report,) = loop(lambda step: regions(model=10, lookup=1 + 20 * (step >= 600)), 1000)
    found = only(report, "growing_step")
    assert (found["title"], found["path"]) == ("Steps became slower, in lookup", ("step", "lookup"))
    assert found["gain_pct"] == approx(100 * 8 / 19, abs=5)


def test_a_slower_machine_is_not_growth(clock):
    (report,) = loop(lambda step: regions(model=10 * (1 + step // 50), lookup=1 + step // 50))
    assert not causes(report)
    assert "Steps went from 11.0 to 22.0 ms" in text(report)


def test_batches_of_any_length_are_not_growth(clock):
    draw = random.Random(0)
    reports = loop(lambda step: regions(model=draw.uniform(5, 30), lookup=2), 20, epochs=20)
    assert not any("growing_step" in causes(report) for report in reports)


@pytest.fixture
def waiting(clock, monkeypatch, tmp_path):
    """Spends time as a thread does that has no core."""
    waited = []
    monkeypatch.setattr(cpu, "thread_times", lambda thread: (clock.ns - sum(waited), sum(waited)))
    monkeypatch.setattr(cpu.time, "process_time_ns", lambda: clock.ns - sum(waited))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(cgroup, "ROOT", tmp_path / "none")
    return lambda ms: (waited.append(ms * 10**6), delay(ms))


def test_a_machine_that_got_busier_is_contention(waiting):
    def body(step):
        with tp.region("model"):
            delay(10)
            waiting(10 * (step >= 60))
        regions(lookup=1)

    first, second = loop(body, 60, epochs=2)
    assert not causes(first)
    found = only(second, "cpu_contention")
    assert "Other processes" in found["title"]
    assert found["gain_pct"] == approx(100 * 10 / 21, abs=5)


def test_growth_is_still_found_on_a_machine_that_was_always_busy(waiting):
    def body(step):
        for name, ms in ("model", 5), ("lookup", 1 + step // 5):
            with tp.region(name):
                delay(ms), waiting(ms)

    (report,) = loop(body)
    assert sorted(causes(report)) == ["cpu_contention", "growing_step"]


def test_a_little_contention_is_a_remark(waiting):
    (report,) = loop(lambda step: (delay(22), waiting(3)))
    assert not causes(report)
    assert "The machine was busy: training waited for a core for 12% of the epoch." in text(report)


def test_another_of_torchs_threads_has_no_core(waiting, clock, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(cpu, "_all_threads_times", lambda: {1: (clock.ns // 2, clock.ns // 2), 2: (0, 0)})
    (report,) = loop(lambda step: delay(20))
    assert "for 50% of the epoch" in only(report, "cpu_contention")["evidence"]


def test_more_threads_than_cores(waiting, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    (report,) = loop(lambda step: (delay(10), waiting(10)))
    assert "torch.set_num_threads(4)" in only(report, "cpu_contention")["fix"]


@pytest.mark.parametrize(
    ("membership", "quota", "stat"),
    [
        ("0::/job/task", {"job/cpu.max": "150000 100000", "job/task/cpu.max": "max 100000"}, "job"),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}, "cpu"),
    ],
)
def test_a_cgroups_quota(waiting, monkeypatch, tmp_path, membership, quota, stat):
    for name, content in {**quota, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")
    name, unit = ("throttled_usec", 10_000) if stat == "job" else ("throttled_time", 10_000_000)

    def body(step):
        delay(10), waiting(10)
        (tmp_path / stat / "cpu.stat").write_text(f"nr_throttled 3\n{name} {unit * step}\n")

    assert "quota of 1.5 CPUs" in only(loop(body, 40)[0], "cpu_contention")["title"]


@pytest.mark.skipif(cpu.thread_times(os.getpid()) is None, reason="needs Linux's scheduler counts")
def test_a_real_neighbour_is_noticed():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as neighbour:
            try:
                (report,) = loop(lambda step: sum(range(400_000)), 25)
            finally:
                neighbour.kill()
    finally:
        os.sched_setaffinity(0, cores)
    assert report._record.contention > 0.3


def test_three_causes_come_in_the_order_of_their_gains(clock_with_functions):
    def tokenize(step):
        clock_with_functions.ns += 20_000_000

    model = Planted(tokenize)
    model.blocks[1].forward_ms = 6
    model.on_train_batch_end = lambda *_: delay(130 * (model.global_step % 13 == 0))
    report = last(model, 65, max_epochs=2)
    assert causes(report) == ["python_code", "periodic_stall", "slow_module"]
    assert [found["gain_pct"] for found in report.diagnoses] == approx([44, 22, 11], abs=5)


def test_empty_cache_names_its_line(clock):
    report = last(Planted(lambda step: delay(9)))
    site = CallSite("train", "training_step", "memory.empty_cache", f"{__file__}:7", 9_000_000, 0)
    found = changed(report, call_sites=(site,)).diagnoses[0]
    assert (found["cause"], found["source"]) == ("garbage_collection", f"{__file__}:7")
