"""The private parts of torch's DataLoader. Fallback, if any is gone: no worker tree, or no loader at all."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import _utils, dataloader

from . import _find, never_compiled

# Gives the caller a batch, with workers or without.
NEXT = (_find(dataloader, "_BaseDataLoaderIter"), "__next__")
# Makes one batch, in a worker. Their objects have the attributes `dataset` and `collate_fn`.
FETCHES = [
    (_find(_utils, f"fetch.{name}"), "fetch") for name in ("_MapDatasetFetcher", "_IterableDatasetFetcher")
]
# An iterator's method that hands one batch to a worker, as the pair of its number and its indices.
HAND_OUT = "_try_put_index"
# Every module's call passes here. The fallback, replacing `__call__`, takes 1 ms to reach subclasses.
MODULE_CALL = "_call_impl" if "_call_impl" in vars(nn.Module) else "__call__"

_CLASSES = [
    ("torch.utils.data.dataloader", "DataLoader", "_MultiProcessingDataLoaderIter"),
    ("torchdata.stateful_dataloader.stateful_dataloader", "StatefulDataLoader",
     "_StatefulMultiProcessingDataLoaderIter"),
]  # fmt: skip


def classes() -> list[tuple[type, type | None]]:
    """Each class of loader that has been imported, with that of its iterator over workers."""
    found = [[_find(sys.modules.get(module), name) for name in names] for module, *names in _CLASSES]
    return [(loader, iterator) for loader, iterator in found if loader]


class Settings(NamedTuple):
    workers: int
    persistent_workers: bool
    pin_memory: bool
    prefetch_factor: int | None
    batch_size: int | None


def is_understood(iterator: object) -> bool:
    """Whether the functions below work on it."""
    needed = ("_dataset", "_index_sampler", "_num_workers", "_persistent_workers", "_pin_memory")
    return all(name in getattr(iterator, "__dict__", ()) for name in needed)


def settings(iterator: Any) -> Settings:
    prefetch = vars(iterator).get("_prefetch_factor")
    size = getattr(iterator._index_sampler, "__dict__", {}).get("batch_size")
    return Settings(
        int(iterator._num_workers),
        bool(iterator._persistent_workers),
        bool(iterator._pin_memory),
        prefetch if type(prefetch) is int else None,
        size if type(size) is int else None,
    )


def dataset(iterator: Any) -> object:
    return iterator._dataset


def sampler(loader_or_iterator: object) -> object:
    """What ties an iterator to its loader, which it does not keep."""
    return getattr(loader_or_iterator, "_index_sampler", None)


@never_compiled
def kept_iterator(loader: object) -> object:
    """A loader with persistent workers uses one iterator for every pass."""
    return vars(loader).get("_iterator")


class _RenumberingQueue:
    def __init__(self, queue: Any, renumber: Callable[[int], int]) -> None:
        self._queue = queue
        self._renumber = renumber

    def put(self, task: Any, *args: Any, **kwargs: Any) -> None:
        if type(task) is tuple and len(task) == 2 and type(task[0]) is int:
            task = self._renumber(task[0]), task[1]
        self._queue.put(task, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


@contextmanager
def renumbering(iterator: object, renumber: Callable[[int], int]) -> Iterator[None]:
    """Meanwhile a worker gets `renumber(number)` as a batch's number. Each pass counts from 0."""
    members = vars(iterator)
    if (queues := members.get("_index_queues")) is None:
        yield
        return
    try:
        members["_index_queues"] = [_RenumberingQueue(queue, renumber) for queue in queues]
        yield
    finally:
        members["_index_queues"] = queues
