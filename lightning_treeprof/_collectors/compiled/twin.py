"""A wrapper's twin: the same code, with a mark before each kernel."""

import contextlib
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ..._events.active import RunLog
from ..._events.call_tree import Frame
from ..._patches import Function, Patch
from ..._torch_private import profiler_is_running, profiler_scope
from ..._torch_private.inductor import Generated
from .wrapper import Wrapper

# The twin holds our functions as constants, so that it needs nothing added to the generated module.
_MARK, _LAUNCH = "treeprof mark", "treeprof launch"


class Marks(NamedTuple):
    log: RunLog
    # For each kernel, the stacks to pass through before it.
    moves: Sequence[Sequence[Frame]]
    is_inspected: bool


class _Running(threading.local):
    marks: Marks | None = None


running = _Running()


def move(log: RunLog, frames: Sequence[Frame]) -> None:
    try:
        for frame in frames:
            log.move(frame)
    except Exception as error:
        log.fail(error)


def _mark(kernel: int) -> None:
    if marks := running.marks:
        if frames := marks.moves[kernel]:
            move(marks.log, frames)
        marks.log.launches += 1


def _launch(name: str, kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
    if (marks := running.marks) and marks.is_inspected:
        try:
            for observer in marks.log.observers:
                observer.kernel(name, args)
        except Exception as error:
            marks.log.fail(error)
    # torch's profiler names Triton's kernels itself, but does not see those for the CPU.
    if not (name.startswith("cpp_") and profiler_is_running()):
        return kernel(*args, **kwargs)
    with profiler_scope(name):
        return kernel(*args, **kwargs)


def _marked(wrapper: Wrapper) -> list[str]:
    lines = list(wrapper.lines)
    for index, kernel in enumerate(wrapper.kernels):
        if kernel.is_generated:
            launch = f"{_LAUNCH!r}.__call__({kernel.callee.removesuffix('.run')!r}, {kernel.callee}, "
            lines[kernel.line] = lines[kernel.line].replace(f"{kernel.callee}(", launch, 1)
        line = lines[kernel.first_line]
        text = line.lstrip()
        lines[kernel.first_line] = f"{line.removesuffix(text)}{_MARK!r}.__call__({index}); {text}"
    return lines


def _compile_like(original: CodeType, lines: list[str]) -> CodeType:
    """With the same file and line numbers, so that a traceback reads the same."""
    source = "\n" * (original.co_firstlineno - 1) + "\n".join(lines)
    module = compile(source, original.co_filename, "exec", dont_inherit=True)
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))


class Twin(Patch):
    """torch holds the function in several places, so it is its code that is replaced."""

    def __init__(self, function: FunctionType, wrapper: Wrapper) -> None:
        self.function = function
        self._original = function.__code__
        code, ours = _compile_like(self._original, _marked(wrapper)), {_MARK: _mark, _LAUNCH: _launch}
        self._code = code.replace(co_consts=tuple(ours.get(value, value) for value in code.co_consts))

    def apply(self) -> None:
        self.function.__code__ = self._code

    def remove(self) -> None:
        self.function.__code__ = self._original


# Graphs with the same code share one function, and so do runs that overlap.
_twins: weakref.WeakValueDictionary[FunctionType, Twin] = weakref.WeakValueDictionary()


def twin_of(code: Generated, wrapper: Wrapper) -> Twin | None:
    """None if the function is not what torch's copy of its text says: someone has edited the cache's file."""
    function = code.function
    with contextlib.suppress(OSError):
        if Path(function.__code__.co_filename).read_text("utf-8", "replace") != code.source:
            return None
    return _twins.get(function) or _twins.setdefault(function, Twin(function, wrapper))
