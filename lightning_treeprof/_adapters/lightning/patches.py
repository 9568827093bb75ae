"""What Lightning tells no profiler: batch sizes, loaders starting, exceptions, and waits for other ranks.

A callback would hear of some, but users index and call `trainer.callbacks`. Each patch is of a private
name, and has a fallback for when that is gone.
"""

import functools
import sys
from collections import UserDict
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from ..._events.active import RunLog, active, timed
from ..._events.labels import Label
from ..._patches import Entry, EqualToOriginal, Function, Patch, Wrapped
from ..._torch_private import cuda_devices_in_use, never_compiled, passes_through
from .names import LOADER_START

if TYPE_CHECKING:
    from .loops import Loops

_WAIT_FOR_RANKS = Label("wait for ranks", "comm", part="comm")
_WAIT_FOR_GPU = Label("wait for GPU", "sync")

_running: dict[RunLog | None, "Loops"] = {}


def for_trainer(loops: "Loops") -> list[Patch]:
    trainer = loops.trainer
    is_old = any(cls.__module__.startswith("pytorch_lightning.") for cls in type(trainer).__mro__)
    package = "pytorch_lightning" if is_old else "lightning.pytorch"
    patches = [Entry(_running, loops.run.log, loops), *_for_package(package)]
    if trainer.world_size > 1:
        loop: Any = type(trainer.fit_loop.epoch_loop)
        strategy: Any = type(trainer.strategy)
        patches.append(_wait(loop, "_broadcast_sigterm_tensor", True))
        patches += [_wait(strategy, name, True) for name in ("barrier", "broadcast")]
        patches += [_wait(strategy, name, False) for name in ("reduce", "all_gather")]
    return patches


@cache
def _for_package(package: str) -> list[Patch]:
    def find(module: str, name: str | None = None) -> object:
        found = sys.modules.get(f"{package}.{module}")
        return getattr(found, name, None) if name else found

    return [
        # Fallback: a failed run is written when the next begins, or at exit.
        Wrapped(find("trainer.call"), "_interrupt", _wrap_interrupt),
        # Fallback: samples a second are absent.
        Wrapped(find("core.module", "LightningModule"), "_apply_batch_transfer_handler", _wrap_transfer),
        # Fallback: start-up is part of `between`'s self time and of the first data wait.
        Wrapped(find("loops.fetchers", "_PrefetchDataFetcher"), "__iter__", _wrap_loader_start),
        Wrapped(find("loops.fetchers", "_DataLoaderIterDataFetcher"), "__iter__", _wrap_loader_start),
    ]


def _wrap_interrupt(interrupt: Function) -> Function:
    @functools.wraps(interrupt)
    def end_run_first(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Before the loggers close, and whatever the callbacks do."""
        try:
            for loops in list(_running.values()):
                if loops.trainer is trainer:
                    loops.end(complete=False)
        finally:
            interrupt(trainer, *args, **kwargs)

    return end_run_first


def _wrap_transfer(transfer: Function) -> Function:
    @functools.wraps(transfer)
    @passes_through
    def transfer_and_count(*args: Any, **kwargs: Any) -> Any:
        batch = transfer(*args, **kwargs)
        if not is_dynamo_compiling() and (loops := _running.get(active.here())) and loops.samples is None:
            try:
                loops.samples = _batch_size(batch)
            except Exception as error:
                loops.run.log.faults.report("counting samples", error)
        return batch

    return transfer_and_count


@never_compiled
def _batch_size(batch: Any) -> int | None:
    """The length of the batch's first tensor."""
    for _ in range(4):
        if type(batch) in (list, tuple) and batch and isinstance(batch[0], torch.Tensor):
            batch = batch[0]
        if isinstance(batch, torch.Tensor):
            return None if batch.is_nested or not (shape := batch.shape) else shape[0]
        values = getattr(batch, "data", batch) if isinstance(batch, UserDict) else batch
        members = list(values.values()) if isinstance(values, dict) else values
        if not isinstance(members, list | tuple) or not members:
            return None
        batch = next((member for member in members[:8] if isinstance(member, torch.Tensor)), members[0])
    return None


def _wrap_loader_start(start: Function) -> Function:
    timed_start = timed(LOADER_START, start)

    @functools.wraps(start)
    def start_loader(fetcher: Any) -> Any:
        loops = _running.get(active.here())
        if loops is None or loops.run.log.top.in_hook:
            return start(fetcher)
        loops.leave_steps()
        result = timed_start(fetcher)
        with loops.run.log.faults.guard("counting workers"):
            counts = (getattr(loader, "num_workers", None) for loader in fetcher.combined_loader.flattened)
            workers = max((count for count in counts if isinstance(count, int)), default=None)
            loops.loader_started(workers, has_fetched=fetcher.fetched > 0)
        return result

    return start_loader


@cache
def _wait(owner: Any, name: str, synchronizes: bool) -> Patch:
    """A method in which a rank waits for slower ones. Unnamed, the wait would count against this rank.

    Lightning stores `strategy.reduce` with each logged metric, and compares it in later runs.
    """
    home = next((cls for cls in owner.__mro__ if name in vars(cls)), owner)
    if home is not owner:
        return _wait(home, name, synchronizes)
    return Wrapped(owner, name, partial(_wrap_wait, synchronizes=synchronizes))


def _wrap_wait(method: Function, *, synchronizes: bool) -> Function:
    wait = timed(_WAIT_FOR_RANKS, method)

    @passes_through
    def wait_for_gpu_first(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            _wait_for_gpu()
        return wait(*args, **kwargs)

    return EqualToOriginal(method, wait_for_gpu_first if synchronizes else wait)


@never_compiled
def _wait_for_gpu() -> None:
    """The method is about to wait for this rank's own queued work, which is no other rank's fault."""
    loops = _running.get(active.here())
    device = loops and loops.trainer.strategy.root_device
    if device and device.type == "cuda" and device.index in cuda_devices_in_use():
        _synchronize(torch.cuda.current_stream(device))


_synchronize = timed(_WAIT_FOR_GPU, lambda stream: stream.synchronize())
