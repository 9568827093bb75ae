"""What the GPU's diagnoses name, on a real GPU. How well they predict is for the benchmarks."""

import linecache

import jobs
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_treeprof as tp

pytestmark = pytest.mark.gpu


def reads_item(x):
    total = x.sum()
    value = total.item()  # waits
    return [value]


def converts(x):
    total = x.sum()
    value = float(total)  # waits
    return [value]


def converts_a_call(x):
    x = x.abs()
    value = float(x.sum())  # waits
    return [value]


def branches(x):
    total = x.sum()
    if total > 1e30:  # waits
        raise OverflowError
    return total


def formats(x):
    total = x.sum()
    text = f"{total:.3f}"  # waits
    return [text]


def masks(x):
    mask = x[0] > 0
    chosen = x[0][mask]  # waits
    return chosen.sum()


def finds_nonzero(x):
    places = torch.nonzero(x[0])  # waits
    return places.sum()


def diagnoses(model, step, batches=range(40), **options):
    with tp.profile(model, **options) as prof:
        for batch in tp.iter(batches, "data"):
            step(batch)
            prof.step()
    return {found["cause"]: found for found in prof.report.diagnoses}


def wide(layers=4, dtype=torch.bfloat16):
    model = nn.Sequential(*(nn.Linear(4096, 4096, device="cuda", dtype=dtype) for _ in range(layers)))
    return model, torch.randn(8192, 4096, device="cuda", dtype=dtype)


@pytest.mark.parametrize(
    "read", [reads_item, converts, converts_a_call, branches, formats, masks, finds_nonzero]
)
def test_a_synchronization_is_traced_to_its_line(read):
    model, x = wide(16)

    def step(_):
        jobs.delay(5)
        with torch.no_grad():
            read(model(x))

    file, _, line = diagnoses(model, step)["gpu_sync"]["source"].rpartition(":")
    assert file == __file__
    assert linecache.getline(file, int(line)).endswith("# waits\n")


def test_a_synchronization_in_a_librarys_module_names_the_librarys_function():
    model, x = wide(16)
    # With no momentum, it reads its count of batches.
    model.append(nn.BatchNorm1d(4096, momentum=None, device="cuda"))
    found = diagnoses(model, lambda _: (jobs.delay(5), model(x)))["gpu_sync"]
    assert "in torch.forward()" in found["evidence"]
    assert found["title"].startswith("16 makes the host wait")


@pytest.mark.parametrize(
    ("pinned", "non_blocking", "causes"),
    [(False, True, {"pageable_copy"}), (False, False, {"pageable_copy"}), (True, True, set())],
)
def test_a_plain_loops_copy_from_pageable_memory(pinned, non_blocking, causes):
    # Enough work on the GPU to hide the pinning, however slow the host.
    model, x = wide(48)
    batch = x.cpu().pin_memory() if pinned else x.cpu()
    loader = DataLoader([batch] * 40, batch_size=None, pin_memory=pinned)
    found = diagnoses(model, lambda batch: model(batch.to("cuda", non_blocking=non_blocking)), loader)
    assert found.keys() & {"pageable_copy", "gpu_sync"} == causes


@pytest.mark.parametrize("fused", [None, True])
def test_an_optimizer_that_has_a_fused_form(fused):
    model, x = wide(8, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def step(_):
        model(x[:8]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    assert ("unfused_optimizer" in diagnoses(model, step)) == (not fused)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_in_float32(dtype):
    model, x = wide(2, dtype)
    found = diagnoses(model, lambda _: (model(x).sum().backward(), torch.cuda.synchronize()))
    is_known = any(name in torch.cuda.get_device_name() for name in ("H100", "H200", "A100"))
    assert not is_known or ("float32_matmul" in found) == (dtype is torch.float32)


def test_recomputation_says_what_memory_it_saves():
    model, x = wide(8)

    def step(_):
        middle = checkpoint(model[:4], x, use_reentrant=False)
        checkpoint(model[4:], middle, use_reentrant=False).sum().backward()
        torch.cuda.synchronize()

    assert "Turn it off: that needs about 403 MB more" in diagnoses(model, step)["recompute"]["fix"]


def test_growth_names_the_module_whose_outputs_stay():
    model, x = wide(2)
    kept = []
    found = diagnoses(model, lambda _: kept.append(model(x[:256]).detach()))
    assert found["memory_growth"]["path"][-1] == "1"
    assert "rises by 2.1 MB a step" in found["memory_growth"]["evidence"]
