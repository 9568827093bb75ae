"""FLOPs and limits on a real GPU."""

import contextlib

import jobs
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import lightning_treeprof as tp

pytestmark = pytest.mark.gpu
PEAKS = {"peak_flops_per_s": 1e15, "peak_bytes_per_s": 3e12}


def profiled(model, step, steps=14, **options):
    with tp.profile(model, **options) as prof:
        for _ in range(steps):
            step()
            prof.step()
    jobs.assert_adds_up(prof.report)
    return prof.report, jobs.rows(prof.report, tree="sampled")


def test_each_bound_is_told_apart():
    class Three(nn.Module):
        def __init__(self):
            super().__init__()
            self.large, self.act, self.small = nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(8, 8)

        def forward(self, x):
            return self.small(self.act(self.large(x))[:8, :8])

    model, x = Three().cuda().bfloat16(), torch.randn(32768, 4096, device="cuda", dtype=torch.bfloat16)
    report, rows = profiled(model, lambda: model(x), **PEAKS)
    bounds = {row["module"]: row["bound"] for row in rows.values() if row["module"]}
    assert bounds == {"large": "arithmetic", "act": "memory", "small": "launching"}
    assert report.mfu_pct > 0


@pytest.mark.parametrize(
    "backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
)
def test_attention_counts_whole_in_every_backend(backend):
    x = torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with sdpa_kernel(backend):
        _, rows = profiled(
            None, lambda: F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
        )
    assert rows[""]["flops"] == 7 * 2 * 8 * 128 * 128 * 64


def test_weights_stay_the_same_with_cudnn_autocast_and_a_fused_optimizer():
    def train(profile):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.LSTM(14, 6, 2)]).cuda()
        optimizer, scaler = (
            torch.optim.AdamW(model.parameters(), fused=True),
            torch.amp.GradScaler(init_scale=4),
        )
        with profile(model) as prof, torch.backends.cudnn.flags(enabled=True, deterministic=True):
            for _ in range(8):
                with torch.autocast("cuda"):
                    x = F.dropout(model[1](model[0](torch.randn(4, 8, 16, device="cuda"))))
                    loss = model[2](x)[0].prod(2).sum()
                scaler.scale(loss).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                prof and prof.step()
        return model.state_dict(), prof

    weights, prof = train(tp.profile)
    torch.testing.assert_close(weights, train(lambda _: contextlib.nullcontext())[0], rtol=0, atol=0)
    recurrent = [
        row["flops"] for row in jobs.rows(prof.report, tree="sampled").values() if row["module"] == "2"
    ]
    forward = 2 * 32 * 4 * 6 * (14 + 6 + 6 + 6)
    assert recurrent == [forward, 2 * forward]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_models_count_unless_a_cuda_graph_hides_them(mode):
    def run(profile):
        model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).cuda()
        compiled, x = torch.compile(model, mode=mode), torch.randn(32, 64, device="cuda")
        with profile(model) as prof:
            for _ in range(16):
                compiled(x).sum().backward()
                model.zero_grad()
                prof and prof.step()
        return prof

    prof, counts = jobs.counts(lambda: run(lambda model: tp.profile(model, **PEAKS)))
    assert counts == jobs.counts(lambda: run(lambda _: contextlib.nullcontext()))[1]
    flops = jobs.rows(prof.report, tree="sampled")[""]["flops"]
    if mode == "default":
        assert flops == 5 * 2 * 32 * 64 * 64
    else:
        assert (flops, prof.report.mfu_pct) == (None, None)
        assert "FLOPs are not counted: a replayed CUDA graph hides its operators." in prof.report.notes


def test_a_graph_can_be_captured_in_the_counted_step():
    model, x, graph = nn.Linear(8, 8).cuda(), torch.ones(2, 8, device="cuda"), torch.cuda.CUDAGraph()
    with tp.profile(model) as prof, torch.no_grad():
        expected = model(x) + 1
        prof.step()
        with torch.cuda.graph(graph):
            found = model(x) + 1
        prof.step()
        graph.replay()
    assert torch.equal(found, expected)
