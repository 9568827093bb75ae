"""Recompiles, with Dynamo's reason."""

import pytest
import torch
from jobs import delay

import lightning_treeprof as tp
from lightning_treeprof._events import totals


def scale(x, factor):
    return x * factor


def shift(x):
    return x + 1


def compiled(function, ms):
    def backend(graph, inputs):
        delay(ms)
        return graph

    return torch.compile(function, backend=backend, dynamic=False)


def run(steps, step):
    torch.compiler.reset()
    with tp.profile() as prof:
        for index in range(steps):
            step(index)
            delay(100)
            prof.step()
    return prof.report


@pytest.mark.parametrize(
    ("arguments", "reason", "fix"),
    [
        (lambda n: (torch.ones(2 + n // 4), 2), "size mismatch at index 0", "fixed shape"),
        (lambda n: (torch.ones(2), 2 + n // 4), "factor == 2", "as a tensor"),
    ],
)
def test_recompiles_have_their_reason_and_function(clock, arguments, reason, fix):
    function = compiled(scale, 500)
    (found,) = run(10, lambda n: function(*arguments(n))).diagnoses
    assert (found["cause"], found["path"]) == ("recompiling", ("step", "compile"))
    assert reason in found["evidence"]
    assert fix in found["fix"]
    assert found["source"] == f"{__file__}:{scale.__code__.co_firstlineno}"
    assert found["gain_pct"] == pytest.approx(100 * 1000 / 2500)


def test_a_smaller_last_batch_of_the_first_epoch_is_no_fault(clock):
    function = compiled(shift, 500)
    assert run(8, lambda n: function(torch.ones(2 if n == 7 else 4))).diagnoses == []


@pytest.mark.parametrize("when", [0, 4])
def test_a_first_compile_is_not_called_a_recompile(clock, when):
    slow, quick = compiled(scale, 3000), compiled(shift, 240)

    def step(index):
        quick(torch.ones(2))
        if index == when:
            slow(quick(torch.ones(3)), 2)

    text = str(run(6, step))
    assert "3.24 s" not in text.replace("Compiling took 3.48 s", "")
    assert ("Recompiled at train step 4, in 0.24 s" in text) == ("Recompiled" in text) == (when == 4)


def test_recompiles_past_the_cap_on_the_list_still_count(clock, monkeypatch):
    monkeypatch.setattr(totals, "_COMPILATIONS_KEPT", 4)
    function = compiled(shift, 100)
    (found,) = run(7, lambda n: function(torch.ones(2 + n))).diagnoses
    assert found["title"] == "torch.compile recompiled on 5 steps after warm-up"
    assert found["evidence"].startswith("That took 500 ms")
