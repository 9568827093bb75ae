"""Dataloader workers in a process that has a CUDA context, which they must never touch."""

import gc

import jobs
import pytest
import torch
import worker_jobs
from torch.utils.data import DataLoader

import lightning_treeprof as tp

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*multi-threaded")]


class Synchronizes(worker_jobs.Images):
    def __getitem__(self, index):
        with tp.region("decode", sync=True):
            return super().__getitem__(index)


@pytest.mark.parametrize("pin_memory", [False, True])
def test_a_fit_on_the_gpu_has_a_worker_tree(pin_memory):
    torch.cuda.init()
    batches = DataLoader(
        Synchronizes(20), 2, num_workers=2, pin_memory=pin_memory, multiprocessing_context="fork"
    )
    [report] = jobs.fit(train=batches, options={"nvtx": True}, accelerator="cuda", devices=1)
    rows = jobs.rows(report, tree="worker")
    assert rows["fetch/decode/Compose/Slow"]["cpu_ms"] >= 6
    assert all(row["cuda_ms"] is None for row in rows.values())
    assert [loader.pin_memory for loader in report._record.loaders] == [pin_memory]


def test_cuda_tensors_that_await_collection_kill_no_worker():
    class Collects(worker_jobs.Images):
        def __getitem__(self, index):
            return gc.collect()

    gc.disable()
    try:
        with tp.profile():
            cycle = [torch.ones(8, device="cuda"), torch.cuda.Event()]
            cycle[1].record()
            cycle.append(cycle)
            del cycle
            assert len(list(DataLoader(Collects(4), 2, num_workers=2, multiprocessing_context="fork"))) == 4
    finally:
        gc.enable()
