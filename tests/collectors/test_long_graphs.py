"""Autograd graphs of any length. Each case has its own process, as the fault would be a segfault."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jobs
import pytest
import torch
from jobs import load, rows
from processes import alone
from torch import nn

import lightning_treeprof as tp


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 4)

    def forward(self):
        return self.gru(torch.ones(5_000, 1, 4))[0][-1].sum()


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 4)

    def forward(self):
        x = state = torch.ones(1, 4)
        for _ in range(5_000):
            state = self.cell(x, state)
        return state.sum()


def train(kind, freed):
    model, kept = kind(), []
    with tp.profile(model, dirpath="out", every_n_steps=1, warmup_steps=0) as prof:
        kept.append(model())
        kept[0].backward()
        if freed == "in the step":
            kept.clear()
        prof.step()
        if freed == "in a thread":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(kept.clear).result()
        prof.step()
    return all(parameter.grad is not None for parameter in model.parameters())


def assert_backward_is_whole(report):
    assert rows(report, tree="sampled")["backward"]["cpu_ms"] > 0
    assert any("graph" in note for note in report.notes), report.notes


@pytest.mark.parametrize(("kind", "freed"), [(Whole, "in the step"), (Looped, "in a thread")])
def test_a_long_sequence_trains(kind, freed):
    assert alone(train, kind, freed)
    assert_backward_is_whole(*load("out"))


def fit():
    class Sequence(jobs.Job):
        def training_step(self, batch, batch_idx):
            return self.whole()

    model = Sequence()
    model.whole = Whole()
    jobs.trainer(tp.TreeProfiler(warmup_steps=0)).fit(model, jobs.loader(2))
    return model.global_step


def test_a_long_sequence_trains_under_a_trainer():
    assert alone(fit) == 2
    assert_backward_is_whole(*load("."))


class Chain(nn.Module):
    def forward(self, state):
        for _ in range(500):
            state = state.neg()
        return state


def grow(steps):
    """Each step adds a short piece to one graph, and differentiates that piece."""
    model, state, total = Chain(), torch.ones(1, requires_grad=True), 0
    with tp.profile(model, dirpath="out", every_n_steps=1, warmup_steps=0) as prof:
        for _ in range(steps):
            start, state = state, model(state)
            total += torch.autograd.grad(state, start, retain_graph=True)[0].item()
            prof.step()
        del start
        # A smaller stack overflows on a shorter graph.
        threading.stack_size(2**20)
        kept, state = [state], None
        with ThreadPoolExecutor(1) as pool:
            pool.submit(kept.clear).result()
    return total


def test_a_graph_that_is_kept_and_grows_over_many_sampled_steps():
    assert alone(grow, 40) == 40
    (report,) = load("out")
    assert rows(report, tree="sampled")["backward"]["calls"] == 40
