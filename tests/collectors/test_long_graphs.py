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


def free_on_a_small_stack(kept):
    """A smaller stack overflows on a shorter graph."""
    threading.stack_size(3 * 2**19)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kept.clear).result()


def grow(steps, retain):
    """Each step adds a short piece to one graph, and differentiates that piece."""
    model, state, total = Chain(), torch.ones(1, requires_grad=True), 0
    with tp.profile(model, dirpath="out", every_n_steps=1, warmup_steps=0) as prof:
        for _ in range(steps):
            start, state = state, model(state)
            total += torch.autograd.grad(state, start, retain_graph=retain)[0].item()
            prof.step()
        del start
        kept, state = [state], None
        free_on_a_small_stack(kept)
    return total


@pytest.mark.parametrize("retain", [True, False])
def test_a_graph_that_is_kept_and_grows_over_many_sampled_steps(retain):
    assert alone(grow, 40, retain) == 40
    (report,) = load("out")
    assert rows(report, tree="sampled")["backward"]["calls"] + rows(report, "probed")[""]["steps"] == 40


def backward_in_pieces(runs):
    model, states, grad = Chain(), [torch.ones(1, requires_grad=True)], torch.ones(1)
    for _ in range(60):
        states.append(model(states[-1]))
    kept = [states[-1]]
    for _ in range(runs):
        with tp.profile(model):
            for _ in range(60 // runs):
                (grad,) = torch.autograd.grad(states.pop(), states[-1], grad)
    free_on_a_small_stack(kept)
    return grad.item()


@pytest.mark.parametrize("runs", [1, 20])
def test_a_backward_pass_in_pieces(runs):
    assert alone(backward_in_pieces, runs) == 1


@pytest.mark.parametrize(("long_graphs", "kept"), [(1, False), (1, True), (3, False), (3, True)])
def test_modules_have_backward_times_after_a_long_graph(clock, long_graphs, kept):
    def short_epoch():
        jobs.train_step(model)
        prof.step()
        report = prof.epoch()
        return jobs.self_ms(report, tree="sampled"), [note for note in report.notes if "graph" in note]

    model, losses = jobs.Net(backward={1: 5}), []
    split = {"backward/Net/blocks/1": 5}, []
    with tp.profile(model, every_n_steps=1, warmup_steps=0) as prof:
        for _ in range(long_graphs):
            losses.append(nn.Sequential(*[Chain()] * 9)(torch.ones(1, requires_grad=True)))
            losses[-1].backward(retain_graph=True)
            if not kept:
                losses.clear()
            prof.step()
        prof.epoch()
        times, notes = short_epoch()
        if len(losses) > 1:
            assert times == {"backward": 5}
            assert ["still in memory" in note for note in notes] == [True]
        else:
            assert (times, notes) == split
        losses.clear()
        assert short_epoch() == split
