"""Gives each logger's calls a row, since Lightning tells no profiler of them."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..._collectors.catalog import source_of
from ..._collectors.functions.stacks import is_overhead
from ..._events.active import active, mark
from ..._events.labels import Label
from ..._events.log import EventLog
from ..._patches import Patch, Wrapped
from ..._torch_private import never_compiled, passes_through
from .methods import Method, home_of

_METHODS = ("log_metrics", "log_hyperparams", "log_graph", "save", "finalize", "after_save_checkpoint")


def logger_patches(loggers: Iterable[object]) -> Iterator[Patch]:
    for logger in loggers:
        for name in _METHODS:
            if isinstance(vars(home := home_of(type(logger), name)).get(name), FunctionType | Method):
                yield _patch(home, name)


@cache
def _patch(home: type, name: str) -> Patch:
    return Wrapped(home, name, _LoggerMethod)


class _LoggerMethod(Method):
    @passes_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not args or (label := _row(type(args[0]))) is None:
            return self.__wrapped__(*args, **kwargs)
        try:
            mark(EventLog.open, label)
            return self.__wrapped__(*args, **kwargs)
        finally:
            mark(EventLog.close, label)


@never_compiled
def _row(cls: type) -> Label | None:
    """None for a logger's calls of its own methods, and for the profiler's calls."""
    log, label = active.here(), _label(cls)
    return None if log is None or log.top.key == label.key or is_overhead(sys._getframe()) else label


@cache
def _label(cls: type) -> Label:
    return Label(cls.__name__, "logger", class_name=cls.__name__, source=source_of(cls, "log_metrics"))
