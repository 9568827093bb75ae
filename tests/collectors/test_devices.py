"""Which GPU is touched, against a stand-in for `torch.cuda` with two."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from jobs import Net, rows, train_step

import lightning_treeprof as tp
from lightning_treeprof import _torch_private as torch_private


class TwoGpus:
    """Like CUDA, it opens a context on the current device for any call that names none."""

    def __init__(self):
        self.current, self.contexts, self.waits = 0, set(), []

    def use(self, *_):
        self.contexts.add(self.current)
        return False

    def synchronize(self):
        self.use()
        self.waits.append(self.current)

    @contextmanager
    def device(self, index):
        previous, self.current = self.current, index
        yield
        self.current = previous

    def event(self, enable_timing):
        def query():
            return not self.use()

        return SimpleNamespace(
            record=lambda stream: None, query=query, synchronize=self.use, elapsed_time=lambda end: 0.001
        )


@pytest.fixture
def cuda(monkeypatch):
    gpus = TwoGpus()
    for name, value in {
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: gpus.current,
        "get_device_name": lambda index: f"GPU {index}",
        "get_device_properties": lambda index: SimpleNamespace(total_memory=2**30),
        "get_allocator_backend": lambda: "pluggable",
        "current_stream": lambda index: SimpleNamespace(cuda_stream=index, query=gpus.use),
        "is_current_stream_capturing": gpus.use,
        "_sleep": gpus.use,
        "synchronize": gpus.synchronize,
        "device": gpus.device,
        "Event": gpus.event,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", gpus.contexts.__contains__, raising=False)
    monkeypatch.setattr(torch_private, "current_stream_id", lambda index: index)
    monkeypatch.setattr(torch_private, "allocator_stats", lambda index: {})
    return gpus


def profile_a_loop():
    model = Net()
    with tp.profile() as prof:
        for _ in range(8):
            with tp.region("work", sync=True):
                train_step(model)
            prof.step()
    return prof.report


def test_a_loop_on_the_second_gpu_leaves_the_first_alone(cuda):
    cuda.contexts.add(1)
    report = profile_a_loop()
    assert (cuda.contexts, set(cuda.waits)) == ({1}, {1})
    assert rows(report, "probed")[""]["steps"] > 0


def test_a_model_on_two_gpus_has_no_gpu_time_and_says_so(cuda):
    cuda.contexts.update((0, 1))
    report = profile_a_loop()
    assert set(cuda.waits) == {0, 1}
    assert {row["cuda_ms"] for row in report.rows()} == {None}
    assert "The model is on 2 devices, so GPU time is absent." in report.notes


def test_an_allocator_with_no_statistics_costs_only_the_memory_figures(cuda, monkeypatch):
    def refuse(index):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    cuda.contexts.add(0)
    monkeypatch.setattr(torch_private, "allocator_stats", refuse)
    report = profile_a_loop()
    assert rows(report, tree="sampled")["work/Net/stem"]["left_bytes"] is None
    assert "peak GPU memory" not in str(report)
