"""Rows for the methods in which a rank waits for slower ones. Unnamed, the wait would count against it."""

import functools
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..._events.active import RunLog, active, timed
from ..._events.labels import Label
from ..._patches import Entry, Function, Patch, Wrapped
from ..._torch_private import cuda_devices_in_use, never_compiled, passes_through

_WAIT_FOR_RANKS = Label("wait for ranks", "comm", part="comm")
_WAIT_FOR_GPU = Label("wait for GPU", "sync")

_devices: dict[RunLog | None, torch.device] = {}


def wait_patches(trainer: Any, log: RunLog) -> list[Patch]:
    loop: Any = type(trainer.fit_loop.epoch_loop)
    strategy: Any = type(trainer.strategy)
    return [
        Entry(_devices, log, trainer.strategy.root_device),
        _patch(loop, "_broadcast_sigterm_tensor", True),
        *(_patch(strategy, name, True) for name in ("barrier", "broadcast")),
        *(_patch(strategy, name, False) for name in ("reduce", "all_gather")),
    ]


@cache
def _patch(owner: Any, name: str, synchronizes: bool) -> Patch:
    home = next((cls for cls in owner.__mro__ if name in vars(cls)), owner)
    if home is not owner:
        return _patch(home, name, synchronizes)
    return Wrapped(owner, name, partial(_Wait, synchronizes=synchronizes))


class _Wait:
    """It equals the method it wraps: Lightning stores `strategy.reduce`, and compares it in later runs."""

    __wrapped__: Function

    def __init__(self, method: Function, *, synchronizes: bool) -> None:
        functools.update_wrapper(self, method)
        self._timed = timed(_WAIT_FOR_RANKS, method)
        self._synchronizes = synchronizes

    @passes_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._synchronizes and not is_dynamo_compiling():
            _wait_for_gpu()
        return self._timed(*args, **kwargs)

    @never_compiled
    def __get__(self, instance: object, owner: object = None) -> Function:
        if is_dynamo_compiling():  # Making a method would break the graph.
            return self.__wrapped__ if instance is None else partial(self.__wrapped__, instance)
        return self if instance is None else MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


@never_compiled
def _wait_for_gpu() -> None:
    """The method is about to wait for this rank's own queued work, which is no other rank's fault."""
    device = _devices.get(active.here())
    if device and device.type == "cuda" and device.index in cuda_devices_in_use():
        _synchronize(torch.cuda.current_stream(device))


_synchronize = timed(_WAIT_FOR_GPU, lambda stream: stream.synchronize())
