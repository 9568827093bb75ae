"""Timed twins of functions, each of the same sort and signature as its original."""

import functools
import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from .. import _checks as check
from .._events.active import active
from .._events.call_tree import Frame
from .._events.labels import Label
from .._torch_private import passes_through
from .annotation import Annotation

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
        wrap(function, Annotation(Label(name, "region", source=source, color=color), sync))
    )
    # Lightning reads hooks' arguments with `getfullargspec`, which does not follow `__wrapped__`.
    if code is not None:
        wrapper.__signature__ = inspect.signature(function)
    return cast(_F, wrapper)


def _plain(function: _Function, annotation: Annotation) -> _Function:
    @passes_through
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not active.on:
            return function(*args, **kwargs)
        with annotation:
            return function(*args, **kwargs)

    return wrapper


def _generator(function: _Function, annotation: Annotation) -> _Function:
    resume = _plain(_resume, annotation)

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
def _awaited(awaitable: Any, annotation: Annotation) -> Generator[Any, Any, Any]:
    """Await as one call, whose frames are set aside at each wait so that other tasks do not nest in it."""
    with annotation:
        log = active.here()
        if log is None or log.top.key != annotation.label.key:
            return (yield from awaitable.__await__())
        frame, token = log.top, object()
        waiting: list[Frame] = []

        def bring_back() -> None:
            nonlocal frame, waiting
            if waiting:
                frame, waiting = log.resume(token, waiting), []

        def resume(method: _Function, argument: object) -> Any:
            nonlocal waiting
            bring_back()
            value = method(argument)
            waiting = log.suspend(token, frame)
            return value

        try:
            return (yield from _relay(awaitable.__await__(), resume))
        finally:
            bring_back()


def _coroutine(function: _Function, annotation: Annotation) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await _awaited(function(*args, **kwargs), annotation)

    return wrapper


def _async_generator(function: _Function, annotation: Annotation) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        pending = inner.asend(None)
        while True:
            try:
                value = await _awaited(pending, annotation)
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
