"""`region`: a named stretch of the user's code."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar, overload

from torch.compiler import is_dynamo_compiling

from .. import _checks as check
from .._events.labels import Label
from .._torch_private import never_compiled
from . import colors
from .annotation import Annotation
from .wrappers import function_name, timed

_F = TypeVar("_F", bound=Callable[..., Any])

_CACHE_SIZE = 1_024


class Region(Annotation):
    __slots__ = ("_named",)

    def __init__(self, name: str | None, color: int | None, sync: bool) -> None:
        label = Label("region" if name is None else check.text("name", name), "region", color=color)
        super().__init__(label, check.flag("sync", sync))
        self._named = name is not None

    def __call__(self, function: _F) -> _F:
        name = self.label.name if self._named else function_name(function)
        return timed(function, name, self.label.color, self.sync)


class _Disabled(Region):
    __slots__ = ()

    @never_compiled
    def __enter__(self) -> None:
        pass

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    def __call__(self, function: _F) -> _F:
        return function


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
    kind = Region if check.flag("enabled", enabled) else _Disabled
    if callable(name):
        return kind(None, colors.resolve(color, color_id), sync)(name)
    made = kind(name, colors.resolve(color, color_id), sync)
    if len(_cache) >= _CACHE_SIZE:
        _cache.clear()
    _cache[key] = made
    return made
