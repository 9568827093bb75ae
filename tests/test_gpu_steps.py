"""Debugging aids and `empty_cache` on a real GPU."""

import jobs
import pytest
import torch

import lightning_treeprof as tp

pytestmark = pytest.mark.gpu


def train(extra=lambda: None, width=2048):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(6))).cuda()
    batch = torch.randn(1024, width, device="cuda")
    with tp.profile(model) as prof:
        for _ in range(2):
            for _ in range(100):
                model(batch).square().mean().backward()
                model.zero_grad()
                extra()
                prof.step()
            prof.epoch()
    return prof.report


def test_empty_cache_is_named_with_its_line():
    def tidy():
        torch.empty(2**30, device="cuda")
        torch.cuda.empty_cache()

    report = train(tidy)
    sources = [one["source"] for one in report.diagnoses if one["cause"] == "garbage_collection"]
    assert sources == [f"{__file__}:{tidy.__code__.co_firstlineno + 2}"], str(report)


def test_launch_blocking_is_named_and_gives_no_false_gpu_time():
    code = "import test_gpu_steps as t; print(t.train(width=512))"
    text = jobs.python("-c", code, CUDA_LAUNCH_BLOCKING="1").stdout
    assert "CUDA_LAUNCH_BLOCKING is on" in text
    assert "% busy" not in text
