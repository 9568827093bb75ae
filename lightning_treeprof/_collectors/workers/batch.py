"""In a worker: times the one batch that an order came with."""

import functools
import gc
import os
import pickle
from contextlib import ExitStack
from time import process_time_ns
from typing import Any

from ..._events.active import RunLog, active
from ..._events.labels import Label
from ..._faults import Faults, is_from_signal
from ..._patches import Function, Wrapped, hold
from ..._torch_private import dataloader
from .functions import RowFunctions
from .messages import Reply, Result
from .search import dataset_class
from .transforms import Transforms, describe, source_of

# What a row's call costs between a transform's other work, which leaves the caches cold.
_CALL_NS = 8_000
# What taking the order and sending the result cost.
_FIXED_NS = 400_000
FETCH_METHODS = ("__getitems__", "__getitem__", "__next__", "__iter__")
_COMPILED = "A dataset calls compiled code, so its transforms have no rows: timing them would recompile it."
_OURS = os.path.dirname(__file__) + os.sep


class _KeptFaults(Faults):
    """The main process gives the warning, once for all workers."""

    first: str | None = None

    def report(self, what: str, error: Exception) -> None:
        if is_from_signal(error):
            raise error
        self.first = self.first or f"{type(error).__name__}: {error}"


class _Batch:
    def __init__(self, reply: Reply, with_functions: bool) -> None:
        self._reply = reply
        self._faults = _KeptFaults()
        self._log = RunLog(self._faults)
        self._transforms = Transforms(self._log, _Batch.make.__code__)
        self._functions = RowFunctions() if with_functions else None

    def make(self, fetch: Function, fetcher: Any, indices: object) -> object:
        log, faults = self._log, self._faults
        started, cpu_started = log.clock(), process_time_ns()
        undo = ExitStack()
        try:
            with faults.guard("starting"):
                self._install(fetcher, undo)
            batch = fetch(fetcher, indices)
        finally:
            with faults.guard("stopping"), undo:
                log.move(log.tree.base)
        with faults.guard("adding up"):
            self._reply.result = pickle.dumps(self._result(started, cpu_started))
        if faults.first:
            self._reply.result = pickle.dumps(Result(fault=faults.first))
        return batch

    def _install(self, fetcher: Any, undo: ExitStack) -> None:
        log, cls = self._log, dataset_class(fetcher.dataset)
        undo.callback(active.remove, log)
        active.add(log)
        hold(undo, *log.pauses.patches(), Wrapped(fetcher, "collate_fn", self._time_collation))
        undo.callback(self._transforms.remove)
        self._transforms.install(fetcher.dataset)
        if self._functions is not None:
            undo.callback(self._functions.end)
            log.observers = (self._functions,)
        log.open(Label("fetch", "data", class_name=cls.__name__, source=source_of(cls, FETCH_METHODS)))

    def _time_collation(self, collate: Function) -> Function:
        def collate_timed(samples: object) -> object:
            with self._faults.guard("timing collation"):
                self._log.move(self._log.tree.base)
                self._transforms.install(collate)
                name, source = describe(collate)
                self._log.open(Label("collate", "data", class_name=name, source=source))
            return collate(samples)

        return collate_timed

    def _result(self, started: int, cpu_started: int) -> Result:
        log = self._log
        if self._functions is not None:
            functions = self._functions.result()
            return Result((), functions, log.clock() - started - self._functions.undisturbed_ns() + _FIXED_NS)
        rows = self._transforms.rows()
        wall_ns = log.clock() - started
        cost_ns = _FIXED_NS + wall_ns - sum(row.self_ns - _CALL_NS * row.calls for row in rows)
        notes = (_COMPILED,) if self._transforms.has_compiled else ()
        return Result(rows, None, cost_ns, process_time_ns() - cpu_started, wall_ns, notes)


# The order that waits for its batch. A worker that has been told to stop makes none.
_ordered: list[_Batch] = []
_waiting = ExitStack()


def accept(number: int, address: str, with_functions: bool) -> Reply:
    _spare_inherited_garbage()
    reply = Reply(number)
    reply.address = address
    _ordered[:] = [_Batch(reply, with_functions)]
    _waiting.close()
    hold(_waiting, *_FETCHES)
    return reply


@functools.cache
def _spare_inherited_garbage() -> None:
    """Timing brings on collections, and one that freed a CUDA tensor would kill a forked worker."""
    gc.freeze()


def _wrap_fetch(fetch: Function) -> Function:
    @functools.wraps(fetch)
    def fetch_timed(fetcher: Any, indices: object) -> object:
        _waiting.close()
        try:
            return _ordered.pop().make(fetch, fetcher, indices) if _ordered else fetch(fetcher, indices)
        except BaseException as error:
            _drop_our_frames(error)
            raise

    return fetch_timed


_FETCHES = [Wrapped(*place, _wrap_fetch) for place in dataloader.FETCHES]


def _drop_our_frames(error: BaseException) -> None:
    """torch puts the traceback's text in the message that the user sees."""
    errors = [error]
    for error in errors:
        kept, entry = [], error.__traceback__
        while entry is not None:
            if not entry.tb_frame.f_code.co_filename.startswith(_OURS):
                kept.append(entry)
            entry = entry.tb_next
        for outer in reversed(kept):
            outer.tb_next, entry = entry, outer
        BaseException.with_traceback(error, entry)
        linked = (error.__cause__, error.__context__)
        errors += [other for other in linked if other is not None and all(other is not e for e in errors)]
