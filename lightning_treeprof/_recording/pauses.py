"""Hears of garbage collections and compilations, which belong to no row that is open at the time."""

import gc
import threading
from contextlib import ExitStack
from typing import Any

from . import torch_private
from .nodes import COMPILE, GC, Label
from .switchboard import board
from .torch_private import never_compiled


def install(undo: ExitStack) -> None:
    gc.callbacks.append(_on_collection)
    undo.callback(_discard, gc.callbacks, _on_collection)
    listen_for_compilation()
    starts, ends = torch_private.compile_callbacks()
    undo.callback(_discard, starts, _on_compile_start)
    undo.callback(_discard, ends, _on_compile_end)


def _discard(callbacks: list[Any], callback: object) -> None:
    if callback in callbacks:
        callbacks.remove(callback)


class _PauseStarts(threading.local):
    collection: int | None = None
    compile: int | None = None


_pause_starts = _PauseStarts()


def is_compiling() -> bool:
    return _pause_starts.compile is not None


def _pause(label: Label, start: int | None, starting: bool) -> int | None:
    """Note a pause's end, or return its start."""
    if (recorder := board.here()) is None:
        return None
    now = recorder.timeline.clock()
    if not starting and start is not None:
        recorder.timeline.note_pause(label, start, now)
    return now if starting else None


@never_compiled
def _on_collection(phase: str, _: object) -> None:
    _pause_starts.collection = _pause(GC, _pause_starts.collection, phase == "start")


@never_compiled
def _on_compile_start(arguments: object = None) -> None:
    _pause_starts.compile = _pause(COMPILE, None, True)
    if (recorder := board.here()) and torch_private.is_recompilation(arguments):
        recorder.recompiled = True


@never_compiled
def _on_compile_end(_: object = None) -> None:
    _pause_starts.compile = _pause(COMPILE, _pause_starts.compile, False)


compile_listeners: list[Any] = []


def listen_for_compilation() -> None:
    """Called before each step too, because `torch.compiler.reset()` drops the callbacks."""
    global compile_listeners
    if _on_compile_start not in compile_listeners:
        compile_listeners, ends = torch_private.compile_callbacks()
        compile_listeners.append(_on_compile_start)
        ends.append(_on_compile_end)
