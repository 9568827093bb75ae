"""Gives each call of a transform a row, for the length of one batch.

An object is timed through its class's `__call__`, so the dataset holds what it always did. A function has
no class of its own: a stand-in takes its place in a `Compose`, only while that `Compose` runs.
"""

import functools
import inspect
from collections.abc import Iterable
from contextlib import ExitStack
from threading import get_ident
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import nn
from torch.compiler import is_dynamo_compiling

from ... import _torch_private as torch_private
from ..._events.active import RunLog
from ..._events.call_tree import Frame, unique_name
from ..._events.labels import PROFILER, Label
from ..._events.rows import rows_of_timings
from ..._patches import Entry, Function, Patch, Wrapped, hold
from ..._record.model import Row
from ..._torch_private import dataloader
from ..functions.stacks import is_users
from . import search
from .origins import users_line

# Of one batch. Later ones, which a dataset must be making as it goes, are only named after their class.
_MAX_KNOWN = 1_000
# Where a class's work is written: in torchvision v2 and albumentations, a base class has the `__call__`.
_WORK = ("forward", "__call__", "transform", "apply", "__init__")

_running: dict[int, "Transforms"] = {}


class _Known(NamedTuple):
    transform: object  # Kept, so that its id stays its own.
    label: Label
    # The attributes that list functions for it to call.
    lists: list[str] | None = None


class Transforms:
    def __init__(self, log: RunLog, outermost: CodeType) -> None:
        """In a forked worker, the frames outside `outermost` are those of the main process."""
        # The user's line that calls a library's transform, by its label's name and source.
        self._callers: dict[tuple[str, str | None], str] = {}
        self._outermost = outermost
        self.has_compiled = False
        self._log = log
        self._undo = ExitStack()
        self._known: dict[int, _Known] = {}
        self._classes: set[type] = set()
        self._innermost: object = None
        # Those of the calls that are open. A signal's exception can keep one from being left.
        self._stand_ins: dict[Patch, None] = {}

    def remove(self) -> None:
        self._undo.close()
        while self._stand_ins:
            self._stand_ins.popitem()[0].remove()
        self._classes.clear()

    def install(self, caller: object) -> None:
        """For those that a dataset or a collate function may call."""
        groups = list(search.reachable(caller))
        # Dynamo would compile a transform again when its `__call__` changes.
        if any(_is_compiled(item) for group in groups for item in group):
            self.has_compiled = True
        if self.has_compiled:
            self.remove()
            return
        hold(self._undo, Entry(_running, get_ident(), self))
        self._patch(nn.Module)
        for group in groups:
            self._name([item for item in group if callable(item) and search.can_time(type(item))])
            for item in group:
                if issubclass(type(item), type) and "Compose" in item.__name__:
                    self._patch(item)

    def rows(self) -> tuple[Row, ...]:
        """Those of the finished batch. A library's transform has the user's line as its source."""
        root, last_step = self._log.tree.root, self._log.snapshot().last_step
        timings = {node: t for node, t in last_step.items() if node.label is not PROFILER}
        # Outside fetching and collation, nothing runs but the profiler.
        timings[root].self_ns = 0
        return tuple(
            replace(row, source=self._callers.get((row.name, row.source), row.source))
            for row in rows_of_timings(root, timings, "")
        )

    def _patch(self, cls: type) -> None:
        if cls not in self._classes:
            self._classes.add(cls)
            if search.can_time(cls):
                hold(self._undo, _call_patch(search.home_of(cls, "__call__")))

    def _name(self, siblings: Iterable[object]) -> None:
        taken: set[str] = set()
        for transform in {id(sibling): sibling for sibling in siblings}.values():
            name, source = describe(transform)
            unique = unique_name(name, taken)
            self._patch(type(transform))
            known = self._known.get(id(transform))
            if known or len(self._known) < _MAX_KNOWN:
                label = _label(unique, name, source)
                self._known[id(transform)] = _Known(transform, label, known.lists if known else None)

    def _meet(self, transform: object) -> _Known:
        """Look inside a transform on its first call."""
        members: list[object] = []
        lists = []
        if issubclass(type(transform), nn.Module):
            members += torch_private.children(transform).values()  # type: ignore[arg-type]
        for attribute, value in list(search.attributes(transform).items()):
            if _lists_transforms(value):
                members += value
                is_compose = attribute == "transforms" or "Compose" in type(transform).__name__
                if is_compose and any(map(_needs_stand_in, value)):
                    lists.append(attribute)
            elif callable(value) and search.can_time(type(value)):
                members.append(value)
        cls: type = type(transform)
        if lists and search.looks_at_identity(cls):  # It could tell a stand-in from its function.
            lists = []
        self._name(members)
        known = _Known(transform, self._label_of(transform), lists)
        if len(self._known) < _MAX_KNOWN:
            self._known[id(transform)] = known
            if is_librarys(known.label) and (line := users_line(self._outermost)):
                self._callers.setdefault((known.label.name, known.label.source), line)
        return known

    def _label_of(self, transform: object) -> Label:
        if known := self._known.get(id(transform)):
            return known.label
        name, source = describe(transform)
        return _label(name, name, source)

    @torch_private.never_compiled
    def enter(self, transform: object) -> "_Call | None":
        log, outer = self._log, self._innermost
        # The second is a subclass that calls its base's `__call__`.
        if log.failed or transform is outer:
            return None
        try:
            known = self._known.get(id(transform))
            if known is None or known.lists is None:
                since = log.clock()
                known = self._meet(transform)
                log.charge(since)
            stand_ins = [_StandIns(transform, name) for name in known.lists] if known.lists else ()
            caller, self._innermost = log.top, transform
            log.open(known.label)
            for patch in stand_ins:
                self._stand_ins[patch] = None
                patch.apply()
        except Exception as error:
            log.fail(error)
            return None
        return caller, outer, stand_ins

    @torch_private.never_compiled
    def leave(self, call: "_Call") -> None:
        caller, self._innermost, stand_ins = call
        try:
            for patch in stand_ins:
                patch.remove()
                self._stand_ins.pop(patch, None)
            self._log.move(caller)
        except Exception as error:
            self._log.fail(error)


_Call = tuple[Frame, object, Iterable[Patch]]


@functools.lru_cache(maxsize=_MAX_KNOWN)
def _call_patch(cls: type) -> Patch:
    return Wrapped(cls, dataloader.MODULE_CALL if cls is nn.Module else "__call__", _wrap)


def _wrap(original: Function) -> Function:
    @functools.wraps(original)
    @torch_private.passes_through
    def call_timed(self: object, /, *args: Any, **kwargs: Any) -> Any:
        transforms = None if is_dynamo_compiling() else _running.get(get_ident())
        if transforms is None or (call := transforms.enter(self)) is None:
            return original(self, *args, **kwargs)
        try:
            return original(self, *args, **kwargs)
        finally:
            transforms.leave(call)

    return call_timed


class _StandIn:
    """Passes for its function in all but identity."""

    __slots__ = ("__wrapped__",)

    def __init__(self, function: Function) -> None:
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call_function(self.__wrapped__, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return tuple.__getitem__, ((self.__wrapped__,), 0)


_call_function = _wrap(lambda function, /, *args, **kwargs: function(*args, **kwargs))


class _StandIns(Patch):
    """For the functions in one attribute. A list is changed in place, since its owner may reorder it."""

    def __init__(self, owner: object, name: str) -> None:
        self._attributes = search.attributes(owner)
        self._name = name
        self._original: Any = self._attributes.get(name)
        self._changed: Any = None

    def apply(self) -> None:
        if not _lists_transforms(original := self._original):
            return
        members = [_StandIn(member) if _needs_stand_in(member) else member for member in original]
        if type(original) is list:
            original[:] = members
        else:
            self._attributes[self._name] = self._changed = tuple(members)

    def remove(self) -> None:
        if type(original := self._original) is list:
            original[:] = [member.__wrapped__ if type(member) is _StandIn else member for member in original]
        elif self._changed is not None and self._attributes.get(self._name) is self._changed:
            self._attributes[self._name] = original


def _lists_transforms(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) <= search.MAX_TRANSFORMS and all(map(callable, value))


def _needs_stand_in(member: object) -> bool:
    return type(member) in (FunctionType, MethodType, functools.partial, type(len))


def _is_compiled(item: Any) -> bool:
    if issubclass(type(item), nn.Module):
        return torch_private.is_compiled(item) and not hasattr(type(item), "original_name")
    return type(item) is FunctionType and torch_private.is_compiled_function(item)


@functools.lru_cache(maxsize=_MAX_KNOWN)
def _label(name: str, class_name: str, source: str | None) -> Label:
    return Label(name, "module", class_name=class_name, source=source)


def is_librarys(label: Label) -> bool:
    """Whether it is of a transform that the user did not write."""
    return label.kind == "module" and not (label.source and is_users(label.source.rpartition(":")[0]))


def describe(transform: Any) -> tuple[str, str | None]:
    """Its name, and its file and line."""
    while type(transform) is functools.partial:
        transform = transform.func
    if _needs_stand_in(transform):
        return transform.__name__, _source(transform)
    cls: type = type(transform)
    return cls.__name__, source_of(cls, _WORK)


@functools.lru_cache(maxsize=_MAX_KNOWN)
def source_of(cls: type, methods: tuple[str, ...]) -> str | None:
    """Of the first of these methods that the nearest class defines."""
    found = (vars(base).get(name) for base in cls.__mro__ for name in methods)
    return next((_source(method) for method in found if type(method) is FunctionType), None)


def _source(function: Function) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"
