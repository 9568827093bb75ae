"""What only a CUDA device can show."""

import contextlib
import itertools
import json
import os
import shutil
import sqlite3
import subprocess
import sys

import jobs
import processes
import pytest
import torch
from jobs import Job, counts, fit, load, loader, rows
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_treeprof as tp
from lightning_treeprof import _torch_private as torch_private
from lightning_treeprof._cli.launch import _bundled_nsys

pytestmark = pytest.mark.gpu
ON_GPU = {"accelerator": "cuda", "devices": 1}
CYCLES = 4_000_000  # about 2 ms


class SpinBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        with tp.region("in backward"):
            torch.cuda._sleep(CYCLES)
        return grad


class Spinning(jobs.Block):
    def __init__(self, where):
        super().__init__()
        self.where = where

    def forward(self, x):
        if self.where == "backward":
            return SpinBackward.apply(super().forward(x))
        torch.cuda._sleep(CYCLES)
        if self.where == "item":
            x.sum().item()
            jobs.delay(3)
        return super().forward(x)


def spinning(*places):
    job = Job()
    for index, where in enumerate(places):
        job.blocks[2 * index + 1] = Spinning(where)
    return job


def spin_ms():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(CYCLES)
    start.record()
    torch.cuda._sleep(CYCLES)
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def costly(report):
    found = rows(report, tree="sampled")
    return {path: row["self_cuda_ms"] for path, row in found.items() if (row["self_cuda_ms"] or 0) > 0.3}


def test_gpu_time_goes_to_the_module_that_launched_it():
    (report,) = fit(spinning("forward", "backward"), loader(16), **ON_GPU)
    expected = dict.fromkeys(["training_step/blocks/1", "backward/blocks/3/in backward"], spin_ms())
    assert costly(report) == pytest.approx(expected, rel=0.1)
    assert rows(report)["backward/in backward"]["calls"] == rows(report)[""]["steps"]
    assert rows(report, tree="sampled")["training_step/stem"]["left_bytes"] > 0
    assert "peak GPU memory" in str(report)


def test_host_time_after_an_item_is_not_gpu_time():
    (report,) = fit(spinning("item"), loader(16), **ON_GPU)
    assert costly(report) == pytest.approx({"training_step/blocks/1": spin_ms()}, rel=0.15)
    assert "synchronizing in blocks.1 forward" in str(report)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_weights_are_bit_identical(precision):
    (report,) = jobs.assert_same_training(Job, val=loader(4), precision=precision, **ON_GPU)
    assert rows(report, "val", "sampled")["validation_step/head"]["cuda_ms"] > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_in_the_autograd_thread(reentrant):
    job = spinning("forward", "backward")
    job.forward = lambda x: checkpoint(
        job.blocks[3],
        checkpoint(job.blocks[1], job.stem(x), use_reentrant=reentrant),
        use_reentrant=reentrant,
    )
    (report,) = fit(job, loader(12), **ON_GPU)
    assert set(costly(report)) == {
        "training_step/blocks/1",
        "backward/recompute/blocks/1",
        "backward/blocks/3/in backward",
    }


def test_ordinary_steps_make_no_cuda_call_and_the_users_peak_is_kept(monkeypatch):
    calls, model = [], jobs.Net().cuda()
    for owner, name in (
        (torch.cuda.Event, "record"),
        (torch.cuda.Event, "query"),
        (torch.cuda, "synchronize"),
        (torch.cuda, "_sleep"),
    ):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, _original=original: calls.append(step) or _original(*a))
    torch.empty(2**26, device="cuda")
    peak, step = torch.cuda.max_memory_allocated(), 0
    with tp.profile(model, every_n_steps=10, warmup_steps=0) as prof:
        for step in range(29):  # noqa: B007
            model(torch.ones(2, jobs.WIDTH, device="cuda")).sum().backward()
            prof.step()
        assert {10} <= set(calls) <= {0, 9, 10, 19, 20}
    assert torch.cuda.max_memory_allocated() >= peak


def test_side_streams_and_graph_capture():
    model, side = nn.Sequential(jobs.Block(), jobs.Block()).cuda(), torch.cuda.Stream()
    x = torch.ones(2, jobs.WIDTH, device="cuda")
    with torch.no_grad(), tp.profile(model, every_n_steps=1, warmup_steps=0) as prof:
        for _ in range(4):
            expected = model[0](x)
            with torch.cuda.stream(side):
                model[1](x)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph), tp.region("captured", sync=True):
                output = model[0](x)
            graph.replay()
            assert torch.equal(output, expected)
            prof.step()
    found = rows(prof.report, tree="sampled")
    assert found["Sequential/0/linear"]["cuda_ms"] > 0
    assert found["Sequential/1"]["cuda_ms"] is found["captured"]["cuda_ms"] is None
    assert "side stream" in str(prof.report)


def test_nothing_is_recorded_into_a_graph_captured_on_the_timed_stream(monkeypatch):
    capturing = []
    for owner, name in ((torch.cuda.Event, "record"), (torch.cuda.Event, "query"), (torch.cuda, "_sleep")):

        def noting(*args, original=getattr(owner, name)):  # noqa: B008
            capturing.append(torch.cuda.is_current_stream_capturing())
            return original(*args)

        monkeypatch.setattr(owner, name, noting)
    model, stream = jobs.Net().cuda().eval(), torch.cuda.Stream()
    x = torch.ones(2, jobs.WIDTH, device="cuda")
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(stream), tp.profile(model, every_n_steps=1) as prof:
        for _ in range(6):
            expected, graph = model(x), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                output = model(x)
            graph.replay()
            assert torch.equal(output, expected)
            prof.step()
    assert set(capturing) == {False}
    assert "graph capture" in str(prof.report)


ALLOCATOR = """
#include <cuda_runtime_api.h>
extern "C" void* take(size_t size, int, cudaStream_t) { void* p; cudaMalloc(&p, size); return p; }
extern "C" void give(void* p, size_t, int, cudaStream_t) { cudaFree(p); }
"""


def fit_with_allocator(path):
    allocator = torch.cuda.memory.CUDAPluggableAllocator(path, "take", "give")
    torch.cuda.memory.change_current_allocator(allocator)
    fit(**ON_GPU)


def test_a_pluggable_allocator(tmp_path):
    nvcc = shutil.which("nvcc") or pytest.skip("needs nvcc")
    (tmp_path / "own.cc").write_text(ALLOCATOR)
    subprocess.run([nvcc, "own.cc", "-o", "own.so", "-shared", "-Xcompiler", "-fPIC"], check=True)
    processes.alone(fit_with_allocator, str(tmp_path / "own.so"))
    (report,) = load(".")
    assert rows(report, tree="sampled")["training_step/stem"]["left_bytes"] is None
    assert "peak GPU memory" not in str(report)


def fit_with_a_backlog():
    class Behind(Job):
        def on_train_batch_end(self, *_):
            torch.cuda._sleep(10 * CYCLES)

    # Each rank plays a node of its own, so that both can use the one GPU.
    os.environ.update(LOCAL_RANK="0", NODE_RANK=os.environ["RANK"])
    rank_zero_only.rank = int(os.environ["RANK"])
    strategy = DDPStrategy(process_group_backend="gloo")
    jobs.trainer(tp.TreeProfiler(), strategy=strategy, num_nodes=2, **ON_GPU).fit(Behind(), loader(40))


def test_a_ranks_own_backlog_is_no_wait_for_other_ranks():
    processes.on_two_ranks(fit_with_a_backlog)
    first, second = (rows(report) for report in load("."))
    for found in first, second:
        assert found["wait for GPU"]["cpu_ms"] > max(10, found["wait for ranks"]["cpu_ms"])


def test_a_graph_that_spans_cpu_and_gpu_keeps_nvtx_balanced(monkeypatch):
    import threading

    depth = {}

    def move(by):
        depth[threading.get_ident()] = depth.get(threading.get_ident(), 0) + by

    monkeypatch.setattr(
        "lightning_treeprof._collectors.ranges._backend", lambda: (lambda *_: move(1), lambda: move(-1))
    )
    model = nn.ModuleList([jobs.Block(), jobs.Block().cuda()])
    with tp.profile(model, use_cuda=True, nvtx=True) as prof:
        model[1](model[0](torch.ones(2, jobs.WIDTH)).cuda()).sum().backward()
        prof.step()
        assert sorted(depth.values()) == [0, 1]
        model[1].linear.weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model[1](torch.ones(2, jobs.WIDTH, device="cuda")).sum().backward()
    assert list(depth.values()) == [0, 0]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(mode):
    def run(profiler):
        def make():
            job = Job()
            job.blocks[1].compile(mode=mode)
            return job

        return counts(lambda: jobs.trained(make, profiler, train=loader(16), **ON_GPU))

    weights, expected = run(None)
    profiled_weights, found = run(tp.TreeProfiler(every_n_steps=1, ops=tp.Ops(13, 15)))
    assert found == expected
    torch.testing.assert_close(profiled_weights, weights, rtol=0, atol=0)
    (report,) = load(".")
    for place in ("training_step", "backward"):
        assert rows(report, tree="sampled")[f"{place}/blocks/1"]["cuda_ms"] > 0
        kernels = [
            p
            for p, r in rows(report, tree="ops").items()
            if p.startswith(f"{place}/blocks/1") and r["self_cuda_ms"]
        ]
        assert any("triton" in path for path in kernels)


def test_operators_and_kernels_agree_with_torchs_table(monkeypatch, tmp_path):
    profiles, raw_events = [], torch_private.raw_events
    monkeypatch.setattr(torch_private, "raw_events", lambda p: profiles.append(p) or raw_events(p))
    (report,) = fit(options={"ops": tp.Ops(3, 6, memory=True, flops=True, stacks=True)}, **ON_GPU)
    ours = {entry["name"]: entry for entry in report.flat()}
    for entry in profiles[0].key_averages():
        if entry.key.startswith("aten::"):
            assert ours[entry.key]["calls"] == entry.count, entry.key
            assert ours[entry.key]["cuda_total_ms"] == pytest.approx(
                entry.device_time_total / 1000, rel=0.02, abs=0.002
            ), entry.key
    ops = rows(report, tree="ops")
    assert ops["backward/blocks/1/linear"]["cuda_ms"] > 0
    assert ops["training_step/stem"]["cuda_alloc_bytes"] > 0
    (backward,) = [
        r
        for p, r in ops.items()
        if p.startswith("backward/blocks/0/act") and p.endswith("threshold_backward")
    ]
    assert (backward["stack"], backward["thread"]) == (
        ops["training_step/blocks/0/act/aten::relu_"]["stack"],
        "autograd",
    )
    report.export("window.trace.json")
    events = json.loads((tmp_path / "window.trace.json").read_text())["traceEvents"]
    starts, ends = ([event["id"] for event in events if event["ph"] == phase] for phase in "sf")
    assert sorted(starts) == sorted(ends) != []
    report.export("gpu.folded", clock="cuda")
    assert "step;backward;blocks;1;linear;" in (tmp_path / "gpu.folded").read_text()


SHARDED = """
import sys, jobs, torch, lightning_treeprof as tp
from lightning.pytorch.strategies import FSDPStrategy
def train(profiler):
    strategy = FSDPStrategy(auto_wrap_policy={jobs.Block}) if sys.argv[1] == "fsdp" else "ddp"
    run = jobs.trainer(profiler, accelerator="cuda", devices=1, strategy=strategy)
    torch.manual_seed(0)
    run.fit(job := jobs.Job(), jobs.loader(12))
    return [p.detach().cpu() for p in job.parameters()]
torch.testing.assert_close(train(tp.TreeProfiler()), train(None), rtol=0, atol=0)
assert torch.distributed.get_backend() == "nccl"
"""


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_nccl(strategy):
    jobs.python("-c", SHARDED, strategy, NCCL_SOCKET_IFNAME="lo")
    found = rows(load(".")[0], tree="sampled")
    for place in ("training_step", "backward"):
        block = found[f"{place}/blocks/2"]
        assert (block["module"], block["class_name"], block["calls"]) == ("blocks.2", "Block", block["steps"])
        assert found[f"{place}/blocks/2/linear"]["cuda_ms"] > 0
    assert found["backward/gradient sync"]["kind"] == "comm"


CAPTURED = """
import jobs, torch, lightning_treeprof as tp
class Marked(jobs.Job):
    def training_step(self, batch, batch_idx):
        with tp.region("marker", color="red"):
            torch.ones(1, device="cuda").erfinv()
        return super().training_step(batch, batch_idx)
jobs.trainer({profiler}, accelerator="cuda", devices=1, max_epochs=2).fit(Marked(blocks=2), jobs.loader(6))
"""


def test_a_real_nsight_systems_report(tmp_path):
    nsys = shutil.which("nsys") or _bundled_nsys() or pytest.skip("needs nsys")
    windows = ("--steps", "4:7", "--steps", "9:11")
    script = CAPTURED.format(profiler=None)
    done = jobs.python(
        "-m", "lightning_treeprof", "nsys", *windows, "-o", "job", sys.executable, "-c", script
    )
    assert "no NVIDIA profiler" not in done.stderr
    paths = sorted(tmp_path.glob("job*.nsys-rep"))
    for path, steps in zip(paths, ([4, 5, 6], [9, 10]), strict=True):
        assert str(path) in done.stderr
        subprocess.run([nsys, "export", "-t", "sqlite", "-o", f"{path}.sqlite", path], check=True)
        with contextlib.closing(sqlite3.connect(f"{path}.sqlite")) as db:
            ranges = db.execute(
                "SELECT coalesce(text, value), start, end, color FROM NVTX_EVENTS "
                "LEFT JOIN StringIds ON textId = id WHERE eventType = 59 ORDER BY start"
            ).fetchall()
            kernels = db.execute(
                "SELECT value FROM CUPTI_ACTIVITY_KIND_KERNEL JOIN StringIds ON demangledName = id"
            ).fetchall()
        assert [name for name, *_ in ranges if name.startswith("step")] == [f"step {step}" for step in steps]
        spans = {name: (start, end) for name, start, end, _ in reversed(ranges)}
        first = f"step {steps[0]}"
        for chain in (
            (first, "training_step", "blocks.1", "blocks.1.linear"),
            (first, "backward", "blocks.1 backward", "blocks.1.linear backward"),
        ):
            for outer, inner in itertools.pairwise(chain):
                assert spans[outer][0] <= spans[inner][0] < spans[inner][1] <= spans[outer][1]
        assert sum("erfinv" in name for (name,) in kernels) == len(steps)
        assert not any("spin" in name for (name,) in kernels)
        with contextlib.suppress(ImportError):
            import nvtx  # noqa: F401

            assert {color for name, *_, color in ranges if name == "marker"} == {0xFFFF0000}


def test_operators_under_nsys_say_so_and_go_on():
    nsys = shutil.which("nsys") or _bundled_nsys() or pytest.skip("needs nsys")
    command = [nsys, "profile", "-t", "cuda", "-s", "none", "--cpuctxsw=none", sys.executable, "-c"]
    script = CAPTURED.format(profiler="tp.TreeProfiler(ops=tp.Ops(2, 4))")
    subprocess.run([*command, script], env=jobs.environment(), check=True)
    assert "nsys holds the GPU" in str(load(".")[0])


def test_nsight_compute_sees_only_the_window():
    ncu = shutil.which("ncu") or pytest.skip("needs ncu")
    flags = [
        "--profile-from-start",
        "off",
        "--clock-control",
        "none",
        "--metrics",
        "gpu__time_duration.sum",
        "--csv",
    ]
    script = CAPTURED.format(profiler="tp.TreeProfiler(capture=tp.Capture(4, 6))")
    done = subprocess.run(
        [ncu, *flags, sys.executable, "-c", script], env=jobs.environment(), capture_output=True, text=True
    )
    if "ERR_NVGPUCTRPERM" in done.stdout or "LibraryNotLoaded" in done.stdout:
        pytest.skip("ncu may not read this GPU's counters")
    assert sum("erfinv" in line for line in done.stdout.splitlines()) == 2, (
        done.stdout[-2000:] + done.stderr[-2000:]
    )
    assert "spin" not in done.stdout
    assert "no NVIDIA profiler" not in done.stderr
