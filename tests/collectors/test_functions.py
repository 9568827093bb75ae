"""Self time, broken down into Python functions."""

import gc
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jobs
import lightning as L
import pytest
import torch
from jobs import Data, Job, Net, delay, fit, load, loader, rows, train_step
from torch.utils.data import DataLoader

import lightning_treeprof as tp
from lightning_treeprof._cli.main import main
from lightning_treeprof._collectors.functions.sampler import frames_of
from lightning_treeprof._collectors.functions.stacks import Place
from lightning_treeprof._collectors.functions.timer import FunctionTimer


def augment(ms=4):
    delay(ms)


def upload(ms=2):
    delay(ms)


def source(function):
    return f"{__file__}:{function.__code__.co_firstlineno}"


def functions(report, phase="train", tree="steps"):
    """The milliseconds of this file's functions."""
    found = rows(report, phase, tree, functions=True).items()
    mine = ((path, row) for path, row in found if row["kind"] == "function" and __file__ in row["source"])
    # Before Python 3.11 a function does not know its class.
    return {"/".join(n.rpartition(".")[2] for n in p.split("/")): round(r["cpu_ms"], 3) for p, r in mine}


def loop(body, steps=40, epochs=1, **options):
    with tp.profile(dirpath="out", **options) as prof:
        for _ in range(epochs):
            for index in range(steps):
                body(index)
                prof.step()
            prof.epoch()
    return load("out")


class Decoding(Data):
    def __getitem__(self, index):
        augment(3)
        return super().__getitem__(index)


class Layer(torch.nn.Identity):
    def forward(self, x):
        upload(5)
        return x


class Planted(Job):
    def __init__(self, ms=4):
        super().__init__(blocks=1)
        self.drop, self.ms = Layer(), ms

    def training_step(self, batch, batch_idx):
        augment(self.ms)
        upload()
        return super().training_step(batch, batch_idx)


class Uploading(L.Callback):
    def on_train_batch_end(self, *_):
        upload(7)


@pytest.mark.parametrize("options", [{}, {"every_n_steps": 1}])
def test_functions_in_a_hook_a_callback_a_dataset_and_a_module(clock_with_functions, options):
    (report,) = fit(Planted(), DataLoader(Decoding(60), 2), options=options, callbacks=[Uploading()])
    everywhere = {
        "data wait/__getitem__": 6,
        "data wait/__getitem__/augment": 6,
        "training_step/augment": 4,
        "training_step/upload": 2,
        "callbacks/on_train_batch_end/upload": 7,
    }
    assert functions(report) == everywhere
    assert functions(report, tree="sampled") == {**everywhere, "training_step/drop/upload": 5}
    assert rows(report, functions=True)["training_step/augment"]["source"] == source(augment)
    assert f"augment (test_functions.py:{augment.__code__.co_firstlineno})" in str(report)
    assert options == {} or rows(report, tree="sampled")[""]["steps"] == 28


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a function does not know its class")
def test_a_loaders_iterator_has_a_name_that_users_know():
    code = iter(DataLoader([])).__next__.__code__
    assert [function.name for function in Place().entering(code, None).stack] == ["DataLoader.__next__"]


def test_a_batch_too_large_to_follow_is_taken_to_go_on_as_it_began(clock_with_functions):
    class Busy(Data):
        def __getitem__(self, index):
            augment(0.3)
            upload(0.1)
            return self.items[index - sum(abs(0) for _ in range(20))]

    (report,) = fit(Job(blocks=1), DataLoader(Busy(400 * 11), 400), options={})
    assert functions(report)["data wait/__getitem__/augment"] == pytest.approx(120, rel=0.02)
    assert functions(report)["data wait/__getitem__/upload"] == pytest.approx(40, rel=0.02)


def test_findings_diff_and_check_judge_rows_whole(clock_with_functions, capsys):
    for folder, ms in [("before", 4), ("after", 24)]:
        fit(Planted(ms), loader(30), options={"dirpath": folder}, max_epochs=2)
    findings = load("after")[-1].findings
    assert [(f["name"], f["ms"]) for f in findings] == [("training_step [self]", 26), ("drop forward", 5)]
    assert not any(finding["changed"] for finding in findings)
    assert findings[0]["evidence"][-1].startswith("92% in ")
    assert main(["diff", "before", "after"]) == 0
    changes = [line for line in capsys.readouterr().out.splitlines() if "+20.0" in line]
    assert [line.split()[0] for line in changes if not line.startswith("step")] == ["training_step"]
    assert (main(["check", "before", "before"]), main(["check", "before", "after"])) == (0, 1)


def test_a_call_in_the_rows_own_code_has_its_line(clock_with_functions):
    # A built-in that moves the clock, with no Python of its own.
    ticks = map(partial(setattr, clock_with_functions, "ns"), itertools.count(5_000_000, 5_000_000))
    with tp.profile() as prof:
        for _ in range(12):
            line, _ = sys._getframe().f_lineno, next(ticks)
            prof.step()
    row = rows(prof.report, functions=True)["next"]
    assert (row["kind"], row["source"], row["cpu_ms"]) == ("function", f"{__file__}:{line}", 5)


def test_a_loops_own_code_is_not_its_callers():
    with tp.profile() as prof:
        for _ in range(12):
            for _ in range(30_000):
                pass
            prof.step()
    names = [row["path"][-1] for row in prof.report.rows() if row["kind"] == "function"]
    assert not any("pytest" in name for name in names)


def test_a_function_of_some_steps_counts_for_those(clock_with_functions):
    def step(index):
        upload(2)
        augment(3 * (index % 3 == 2))

    (report,) = loop(step, 62)
    found = functions(report)
    assert found["step/upload"] == pytest.approx(2, rel=0.1)
    assert found["step/augment"] == pytest.approx(1, rel=0.15)


def test_a_function_that_goes_is_not_named_and_one_that_comes_is(clock_with_functions):
    steps = iter(range(10**6))

    def step(_):
        augment(100) if next(steps) < 600 else upload(20)

    first, *_, last = loop(step, 300, epochs=6)
    assert functions(first) == {"step": 100, "step/augment": 100}
    assert functions(last) == {"step": 20, "step/upload": 20}


def test_under_accumulation_a_function_counts_for_the_steps_that_run_it(clock_with_functions):
    class Averaging(Job):
        def on_before_zero_grad(self, optimizer):
            upload(8)

    (report,) = fit(Averaging(blocks=1, forward={0: 4}), loader(66), options={}, accumulate_grad_batches=4)
    assert functions(report) == {
        "on_before_zero_grad/upload": pytest.approx(rows(report)["on_before_zero_grad"]["cpu_ms"], abs=0.001)
    }


@pytest.mark.parametrize("kind", ["profile", "trace"])
def test_it_yields_to_a_debugger_or_another_profiler(clock_with_functions, kind):
    calls = []

    def tool(frame, event, _):
        calls.extend([event] if event == "call" and frame.f_code is augment.__code__ else [])

    get, put = getattr(sys, f"get{kind}"), getattr(sys, f"set{kind}")
    before = get()
    put(tool)
    try:
        (report,) = loop(lambda _: augment(), 20)
        assert get() is tool
    finally:
        put(before)
    assert (len(calls), functions(report), rows(report)[""]["steps"]) == (20, {}, 18)
    assert "Self time is not broken down by function while" in str(report)


def test_a_profiler_that_starts_in_a_timed_step_stays(clock_with_functions):
    def tool(*_):
        pass

    def step(index):
        if index == 8:
            assert sys.getprofile() is not None
            sys.setprofile(tool)
        augment()

    try:
        loop(step, 20)
        assert sys.getprofile() is tool
    finally:
        sys.setprofile(None)


def test_an_exception_in_a_timed_step_arrives_and_leaves_nothing(clock_with_functions):
    def step(index):
        augment()
        if index == 8:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        loop(step)
    assert not any(thread.name == "treeprof sampler" for thread in threading.enumerate())


def test_timed_steps_change_no_weight_and_no_graph():
    def scale(x):
        time.sleep(0.001)
        return x * 2

    def train(profiler):
        class Compiled(Job):
            step = staticmethod(torch.compile(lambda x: x.sin() + 1, backend="eager"))

            def training_step(self, batch, batch_idx):
                return super().training_step(self.step(scale(batch)), batch_idx)

        return jobs.trained(lambda: Compiled(blocks=1), profiler, loader(20))

    expected, plain = jobs.counts(lambda: train(None))
    weights, profiled = jobs.counts(lambda: train(tp.TreeProfiler()))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert profiled == plain
    assert rows(load(".")[0], "probed")


def test_the_lines_that_collect_garbage_and_read_tensors_are_stored(clock_with_functions):
    class Tidy(Job):
        def training_step(self, batch, batch_idx):
            augment()
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, *_):
            gc.collect(0)
            torch.cuda.empty_cache()
            outputs["loss"].item()

    (report,) = fit(Tidy(blocks=1), loader(12), options={})
    first = Tidy.on_train_batch_end.__code__.co_firstlineno
    assert {(s.row, s.function, s.source) for s in report._record.call_sites} == {
        ("on_train_batch_end", name, f"{__file__}:{first + line}")
        for line, name in enumerate(["gc.collect", "memory.empty_cache", "Tensor.item"], 1)
    }


# The sampler is a thread, so these wait in earnest.


def test_a_function_between_steps():
    class Plotting(Job):
        def on_train_epoch_end(self):
            upload(400)

    (report,) = fit(Plotting(blocks=1), loader(3), options={})
    hook_ms = rows(report, "between")["on_train_epoch_end"]["cpu_ms"]
    assert hook_ms / 2 <= functions(report, "between")["on_train_epoch_end/upload"] <= hook_ms + 0.001


def test_a_function_in_a_block_with_no_steps():
    with tp.profile(model := Net(blocks=1)) as prof:
        train_step(model)
        augment(400)
    jobs.assert_adds_up(prof.report)
    assert functions(prof.report)["augment"] >= 200
    assert functions(prof.report, tree="sampled")["augment"] >= 200


def test_the_function_of_periodic_slow_steps():
    def step(index):
        with tp.region("sync"):
            upload(150 * (index % 30 == 29))

    (report,) = loop(step, 120)
    slow = next(slow for slow in report._record.slow_rows if slow.row == "sync")
    assert {29, 59, 89, 119} <= set(slow.steps)
    assert slow.source.startswith(jobs.__file__)
    assert functions(report)["sync/step/upload"] >= 0.7 * rows(report)["sync"]["cpu_ms"]
    assert "more than usual, in wait (jobs.py:" in " ".join(str(report).split())


def test_another_threads_frames_are_copied_and_the_collector_is_left_as_it_was():
    reader = ThreadPoolExecutor(1)
    frames = reader.submit(frames_of, threading.get_ident()).result()
    assert sys._getframe().f_code in [frame.f_code for frame in frames]
    assert gc.isenabled()
    gc.disable()
    try:
        assert reader.submit(frames_of, -1).result() == []
        assert not gc.isenabled()
    finally:
        gc.enable()
        reader.shutdown()


def test_the_timer_steps_out_of_small_calls_and_comes_back(clock):
    followed = []

    def many():
        for _ in range(5_000):
            followed.append(sys.getprofile() is not None)
        clock.wait(3)

    timer = FunctionTimer(clock)
    for _ in range(2):
        followed.clear()
        timer.start()
        many()
        augment()
        timer.stop()
        times = timer.take().ns
        by_name = {
            n: sum(ns for s, ns in times.items() if any(f.name == n for f in s)) for n in ("many", "augment")
        }
        assert by_name == {"many": 3e6, "augment": 4e6}
        assert sum(followed) < 1_000
    assert not any(followed)


def test_the_timer_lets_recursion_go_as_deep_as_it_could():
    def down(levels):
        return down(levels - 1) + 1 if levels else 0

    def depth(levels=0):
        try:
            return depth(levels + 1)
        except RecursionError:
            return levels

    timer, levels = FunctionTimer(), depth() - 5
    timer.start()
    try:
        assert down(levels) == levels
    finally:
        timer.stop()
    assert timer.error is None
