"""What is installed in the process while any profiler runs, and taken out when the last one stops.

Nothing is put on a model, so copies, pickles and checkpoints hold nothing of the profiler.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from . import pauses, torch_private
from .detail import Detail
from .nodes import OPTIMIZER, Label
from .recorder import BackwardToken, Recorder
from .switchboard import board
from .timeline import Frame
from .torch_private import never_compiled, passes_through

# A method in which a rank waits for the others, and the row for that wait.
Wait = tuple[object, str, Label]

_BUFFER_SYNC = Label("buffer sync", "comm", lifts=True)

_lock = threading.RLock()
_installed: dict[object, ExitStack] = {}


def install(recorder: Recorder, waits: Sequence[Wait]) -> None:
    with _lock:
        board.running.append(recorder)
        board.refresh()
        _once("core", _install_core)
        if recorder.times_optimizers:
            _once("optimizers", _install_optimizer_timing)
        for owner, name, label in (*waits, (*torch_private.BUFFER_BROADCAST, _BUFFER_SYNC)):
            if hasattr(owner, name):
                wrapper = _timed(getattr(owner, name), label)
                _once((owner, name), functools.partial(_replace, owner=owner, name=name, new=wrapper))


def uninstall(recorder: Recorder) -> None:
    with _lock:
        if recorder in board.running:
            board.running.remove(recorder)
        board.refresh()
        while _installed and not board.running:
            _installed.popitem()[1].close()


def _once(key: object, add: Callable[[ExitStack], None]) -> None:
    if key not in _installed:
        add(_installed.setdefault(key, ExitStack()))


def _replace(undo: ExitStack, owner: object, name: str, new: object) -> None:
    old = vars(owner).get(name)

    def restore() -> None:
        # If someone has patched over ours, theirs stays; ours is idle without a recorder.
        if vars(owner).get(name) is new:
            delattr(owner, name) if old is None else setattr(owner, name, old)

    setattr(owner, name, new)
    undo.callback(restore)


def _install_core(undo: ExitStack) -> None:
    global _module_call_buried
    torch_private.load_dynamo()
    # Replacing once and switching with a flag: toggling the replacement itself makes Dynamo recompile.
    current = nn.Module.__call__
    if current is not _module_call and (not _module_call_buried or current is board.original_call):
        board.original_call = current
        board.stock_call = torch_private.is_stock_call(current)
    if current is _module_call or current is board.original_call:
        undo.callback(_restore_module_call)
        nn.Module.__call__ = _module_call  # type: ignore[method-assign]
        _module_call_buried = False
    if run_engine := getattr(*torch_private.ENGINE_ENTRY, None):
        _replace(undo, *torch_private.ENGINE_ENTRY, _engine_entry(run_engine))
    pauses.install(undo)


# Modules


@never_compiled
def _enter_module(module: nn.Module) -> tuple[Recorder, Detail, Frame] | None:
    recorder = board.by_thread.get(threading.get_ident()) or board.here()
    if recorder is None or (detail := recorder.detail) is None:
        return None
    try:
        frame = detail.enter(module)
    except Exception as error:
        recorder.fail(error)
        return None
    return None if frame is None else (recorder, detail, frame)


@never_compiled
def _leave_module(token: tuple[Recorder, Detail, Frame]) -> None:
    try:
        token[1].leave(token[2])
    except Exception as error:
        token[0].fail(error)


_module_call = torch_private.make_module_call(board, _enter_module, _leave_module)
# Whether another tool has patched over ours and still calls it. Patching again would then recurse.
_module_call_buried = False


def _restore_module_call() -> None:
    global _module_call_buried
    _module_call_buried = nn.Module.__call__ is not _module_call
    if not _module_call_buried:
        nn.Module.__call__ = board.original_call  # type: ignore[method-assign]


# Backward


def _engine_entry(run_engine: Callable[..., Any]) -> Callable[..., Any]:
    @passes_through
    def run_backward(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return run_engine(outputs, *args, **kwargs)
        # On an ordinary step of one process, Lightning's own action is all that a pass needs.
        mine = board.by_thread.get(threading.get_ident())
        is_marked = mine is not None and mine.backward_rows and not (mine.detail or mine.distributed)
        if is_marked or (token := _begin_backward(outputs, args, kwargs)) is None:
            return run_engine(outputs, *args, **kwargs)
        try:
            return run_engine(outputs, *args, **kwargs)
        finally:
            _end_backward(*token)

    return run_backward


@never_compiled
def _begin_backward(
    outputs: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Recorder, BackwardToken] | None:
    recorder = board.here()
    # While compiling, torch runs backward passes of its own on fake tensors.
    if recorder is None or pauses.is_compiling():
        return None
    try:
        inputs = args[3] if len(args) > 3 else kwargs.get("inputs")
        return recorder, recorder.begin_backward(outputs, partial_pass=bool(inputs))
    except Exception as error:
        recorder.fail(error)
        return None


@never_compiled
def _end_backward(recorder: Recorder, token: BackwardToken) -> None:
    try:
        recorder.end_backward(token)
    except Exception as error:
        recorder.fail(error)


# Optimizers and waits


@never_compiled
def _mark(label: Label, opening: bool) -> None:
    recorder = board.here()
    if recorder is None or (label is OPTIMIZER and not recorder.times_optimizers):
        return
    try:
        recorder.stepped |= label is OPTIMIZER
        timeline = recorder.timeline
        timeline.open(label) if opening else timeline.close(label)
    except Exception as error:
        recorder.fail(error)


def _install_optimizer_timing(undo: ExitStack) -> None:
    """Every optimizer steps inside a `record_function`. Step hooks would recompile a compiled one."""
    scope = torch.autograd.profiler.record_function
    enter, leave = scope.__enter__, scope.__exit__

    @functools.wraps(enter)
    @never_compiled
    def __enter__(self: Any) -> Any:
        if not is_dynamo_compiling() and str(self.name).startswith(torch_private.OPTIMIZER_SCOPE):
            _mark(OPTIMIZER, True)
        return enter(self)

    @functools.wraps(leave)
    @never_compiled
    def __exit__(self: Any, *details: Any, **named: Any) -> None:
        leave(self, *details, **named)
        if not is_dynamo_compiling() and str(self.name).startswith(torch_private.OPTIMIZER_SCOPE):
            _mark(OPTIMIZER, False)

    _replace(undo, scope, "__enter__", __enter__)
    _replace(undo, scope, "__exit__", __exit__)


def _timed(method: Callable[..., Any], label: Label) -> Callable[..., Any]:
    @functools.wraps(method)
    @passes_through
    def timed(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return method(*args, **kwargs)
        _mark(label, True)
        try:
            return method(*args, **kwargs)
        finally:
            _mark(label, False)

    return timed
