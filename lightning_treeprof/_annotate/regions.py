"""`region`: a named stretch of the user's code."""

from collections.abc import Callable
from contextlib import nullcontext
from threading import get_ident
from typing import Any, TypeVar, overload

from torch.compiler import is_dynamo_compiling

from .. import _checks as check
from .._recording.nodes import Label
from .._recording.switchboard import board
from .._recording.torch_private import never_compiled
from . import colors
from .marks import begin, end
from .wrappers import function_name, timed

_F = TypeVar("_F", bound=Callable[..., Any])

_CACHE_SIZE = 1_024


class Region:
    """It holds no state, so one object serves every use of a name: nested, or in any thread."""

    __slots__ = ("_label", "_sync", "_named", "_enabled")

    def __init__(self, name: str | None, color: int | None, sync: bool, enabled: bool) -> None:
        self._named = name is not None
        self._label = Label("region" if name is None else check.text("name", name), "region", color=color)
        self._sync = check.flag("sync", sync)
        self._enabled = check.flag("enabled", enabled)

    # The test for Dynamo comes first, or compiled code would guard on whether a profiler runs.
    # The usual case goes straight to the timeline, which spares a call at each end.
    @never_compiled
    def __enter__(self) -> None:
        if is_dynamo_compiling() or not board.on or not self._enabled:
            return
        if self._sync or board.nvtx or (recorder := board.by_thread.get(get_ident())) is None:
            begin(self._label, self._sync)
            return
        try:
            recorder.timeline.open(self._label)
        except Exception as error:
            recorder.fail(error)

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if is_dynamo_compiling() or not board.on or not self._enabled:
            return
        if self._sync or board.open_ranges or (recorder := board.by_thread.get(get_ident())) is None:
            end(self._label, self._sync)
            return
        try:
            recorder.timeline.close(self._label)
        except Exception as fault:
            recorder.fail(fault)

    def __call__(self, function: _F) -> _F:
        name = self._label.name if self._named else function_name(function)
        return timed(function, name, self._label.color, self._sync) if self._enabled else function


_cache: dict[object, Region] = {}


@overload
def region(name: _F, /) -> _F: ...
@overload
def region(
    name: str | None = None,
    color: str | int | None = None,
    color_id: int | None = None,
    sync: bool = False,
    enabled: bool = True,
) -> Region: ...
@never_compiled
def region(
    name: Any = None,
    color: str | int | None = None,
    color_id: int | None = None,
    sync: bool = False,
    enabled: bool = True,
) -> Any:
    """Time a block (`with region("mask"):`) or a function (`@region("mask")`) as a row of the tree.

    Args:
        name: The row's name. A decorator without one takes the function's.
        color: The NVTX range's colour: a name, `"#rrggbb"` or an ARGB integer.
        color_id: Or an index into a palette of twelve, which wraps round.
        sync: Synchronize the GPU at both ends, so that host time includes the GPU's work.
        enabled: False silences this annotation.
    """
    if is_dynamo_compiling():
        # Dynamo can break a graph inside this context manager; in any other it gives up the frame.
        return nullcontext()
    plain = color is None and color_id is None and sync is False and enabled is True
    key = name if plain else (name, color, color_id, sync, enabled)
    try:
        return _cache[key]
    except (KeyError, TypeError):
        pass
    if callable(name):
        return Region(None, colors.resolve(color, color_id), sync, enabled)(name)
    made = Region(name, colors.resolve(color, color_id), sync, enabled)
    if len(_cache) >= _CACHE_SIZE:
        _cache.clear()
    _cache[key] = made
    return made
