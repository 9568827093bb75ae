"""The user's own torch profiler and compilation, in mid-run."""

import pytest
import torch
from jobs import Net, assert_adds_up, rows, train_step
from processes import alone, our_warnings

import lightning_treeprof as tp


def profile_both(start, wait, warmup, window):
    """Theirs starts before step `start`. Returns the matrix products in each of its traces."""
    model, traces = Net(1), []
    theirs = torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=wait, warmup=warmup, active=2, repeat=1),
        on_trace_ready=lambda done: traces.append(sum(e.name == "aten::addmm" for e in done.events())),
    )
    with our_warnings() as warned, tp.profile(model, ops=tp.Ops(*window)) as prof:
        for index in range(12):
            if index == start:
                theirs.start()
            train_step(model)
            if index >= start:
                theirs.step()
            prof.step()
        theirs.stop()
    assert_adds_up(prof.report)
    return traces, warned, prof.report.notes


@pytest.mark.parametrize(
    ("start", "wait", "warmup", "window"),
    [
        (0, 4, 1, (3, 8)),
        (0, 1, 4, (3, 8)),
        (0, 1, 4, (2, 4)),
        (4, 0, 1, (3, 9)),
        (4, 0, 0, (3, 9)),
    ],
    ids=[
        "waiting",
        "warming up",
        "warming up throughout",
        "started inside",
        "started inside at once",
    ],
)
def test_our_window_yields_to_a_scheduled_profiler(start, wait, warmup, window):
    traces, warned, notes = alone(profile_both, start, wait, warmup, window)
    assert traces == [2 * 3]
    assert any("profiler" in message for message in warned), warned
    assert any("profiler" in note for note in notes), notes


def test_a_module_compiled_after_the_first_sample_is_labelled():
    model = Net(2)
    with tp.profile(model, every_n_steps=1, warmup_steps=0) as prof:
        labels = []
        for epoch in range(2):
            if epoch:
                model.blocks[1].compile(backend="eager")
            for _ in range(3):
                train_step(model)
                prof.step()
            labels.append(rows(prof.epoch(), tree="sampled")["Net/blocks/1"]["compiled"])
    assert labels == [False, True]
