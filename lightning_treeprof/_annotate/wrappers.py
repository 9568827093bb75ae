"""Timed twins of functions, each of the same sort and signature as its original."""

import functools
import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from .. import _checks as check
from .._recording.nodes import Label
from .._recording.switchboard import board
from .._recording.torch_private import passes_through
from .marks import begin, end

_F = TypeVar("_F", bound=Callable[..., Any])
_Function = Callable[..., Any]


def function_name(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def timed(function: _F, name: str, color: int | None, sync: bool) -> _F:
    if isinstance(function, staticmethod | classmethod):
        return cast(_F, type(function)(timed(function.__func__, name, color, sync)))
    if not callable(function) or isinstance(function, type):
        raise TypeError(check.complaint("what is decorated", function, "a function or method"))
    code = getattr(inspect.unwrap(function), "__code__", None)
    source = code and f"{code.co_filename}:{code.co_firstlineno}"
    wrap = _plain
    if inspect.isgeneratorfunction(function):
        wrap = _generator
    elif inspect.iscoroutinefunction(function):
        wrap = _coroutine
    elif inspect.isasyncgenfunction(function):
        wrap = _async_generator
    wrapper: Any = functools.wraps(function)(
        wrap(function, Label(name, "region", source=source, color=color), sync)
    )
    # Lightning reads hooks' arguments with `getfullargspec`, which does not follow `__wrapped__`.
    if code is not None:
        wrapper.__signature__ = inspect.signature(function)
    return cast(_F, wrapper)


def _plain(function: _Function, label: Label, sync: bool) -> _Function:
    @passes_through
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not board.on:
            return function(*args, **kwargs)
        begin(label, sync)
        try:
            return function(*args, **kwargs)
        finally:
            end(label, sync)

    return wrapper


def _generator(function: _Function, label: Label, sync: bool) -> _Function:
    resume = _plain(_resume, label, sync)

    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        if is_dynamo_compiling():
            return (yield from generator)
        return (yield from _relay(generator, resume))

    return wrapper


@passes_through
def _resume(method: _Function, argument: object) -> Any:
    return method(argument)


@passes_through
def _relay(inner: Any, resume: _Function) -> Generator[Any, Any, Any]:
    """`yield from inner`, with each resumption made through `resume`."""
    method, argument = inner.send, None
    while True:
        try:
            # In a list, so that no name here keeps the value alive while its consumer works.
            box = [resume(method, argument)]
        except StopIteration as stop:
            return stop.value
        try:
            method, argument = inner.send, (yield box.pop())
        except GeneratorExit:
            inner.close()
            raise
        except BaseException as error:
            method, argument = inner.throw, error


@types.coroutine
def _awaited(awaitable: Any, label: Label, sync: bool) -> Generator[Any, Any, Any]:
    """Await as one call, whose frames are set aside at each wait so that other tasks do not nest in it."""
    if not board.on:
        return (yield from awaitable.__await__())
    begin(label, sync)
    recorder = board.here()
    timeline = recorder.timeline if recorder else None
    if timeline:
        timeline.catch_up()
    frame = timeline.top if timeline else None
    parked = None

    def unpark() -> None:
        nonlocal parked
        if timeline and frame and parked:
            timeline.catch_up()
            timeline.resume(frame, parked)
        parked = None

    def resume(method: _Function, argument: object) -> Any:
        nonlocal parked
        unpark()
        value = method(argument)
        if timeline and frame and frame.label is label:
            timeline.catch_up()
            parked = timeline.park(frame)
        return value

    try:
        return (yield from _relay(awaitable.__await__(), resume))
    finally:
        unpark()
        end(label, sync)


def _coroutine(function: _Function, label: Label, sync: bool) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await _awaited(function(*args, **kwargs), label, sync)

    return wrapper


def _async_generator(function: _Function, label: Label, sync: bool) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        pending = inner.asend(None)
        while True:
            try:
                value = await _awaited(pending, label, sync)
            except StopAsyncIteration:
                return
            try:
                pending = inner.asend((yield value))
            except GeneratorExit:
                await inner.aclose()
                raise
            except BaseException as error:
                pending = inner.athrow(error)

    return wrapper
