"""What replacing `nn.Module.__call__` costs an ordinary step: one fit, with it in and out by turns."""

import gc
import random
import statistics
import time
from typing import Any

import lightning as L
import torch
from torch import nn

from lightning_treeprof._collectors.modules import CALL_PATCH

from . import workloads

# Each change empties Python's method caches, so a turn's first steps are left out.
_TURN, _SETTLING_STEPS = 5, 2


class _Turns(L.Callback):
    def __init__(self, seconds: float) -> None:
        self.patched: list[bool] = []
        self._deadline = time.monotonic() + seconds

    def on_train_batch_start(self, trainer: L.Trainer, job: workloads.Job, batch: Any, index: int) -> None:
        turn, offset = divmod(index, _TURN)
        if not offset:
            if turn == len(self.patched):
                self.patched += random.sample([False, True], 2)
            CALL_PATCH.apply() if self.patched[turn] else CALL_PATCH.remove()
            trainer.should_stop = time.monotonic() > self._deadline


def measure(name: str, seconds: float) -> dict[str, Any]:
    job = workloads.make(name)
    if not job.batch.is_cuda:
        torch.set_num_threads(1)
    calls = []
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: calls.append(None)):
        workloads.fit(job, 10)
    gc.collect()
    gc.freeze()
    turns = _Turns(seconds)
    times = workloads.fit(job, 100_000, callbacks=[turns]).step_times
    CALL_PATCH.remove()
    ms = [
        statistics.median(times[end - _TURN + _SETTLING_STEPS : end])
        for end in range(_TURN, len(times), _TURN)
    ]
    pairs = zip(ms[::2], ms[1::2], turns.patched[::2], strict=False)
    added_us = [1000 * (first - second if is_first else second - first) for first, second, is_first in pairs]
    return {
        "step_ms": statistics.median(times),
        "module_calls": len(calls) // 10,
        "added_us": statistics.median(added_us),
        "standard_error_us": workloads.error_of_median(added_us),
    }
