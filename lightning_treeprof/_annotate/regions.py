"""`region` and `func`: a row for a block or a function of the user's."""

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
    """An annotation that also decorates. The row of a decorated function has `suffix` after its name."""

    __slots__ = ("_name", "_suffix")

    def __init__(self, name: str | None, suffix: str, color: int | None, sync: bool) -> None:
        super().__init__(Label(name or "region", "region", color=color), sync)
        self._name, self._suffix = name, suffix

    def __call__(self, function: _F) -> _F:
        name = self._name or function_name(function)
        return timed(function, name + self._suffix, self.label.color, self.sync)


class _Disabled(nullcontext[None]):
    def __call__(self, function: _F) -> _F:
        return function


def _make(
    name: Any, suffix: str, color: str | int | None, color_id: int | None, sync: bool, enabled: bool
) -> Any:
    """A `Region`, or with a function for a name, that function decorated."""
    is_bare = callable(name) or isinstance(name, classmethod)
    given = None if is_bare or name is None else check.text("name", name)
    made = Region(given, suffix, colors.resolve(color, color_id), check.flag("sync", sync))
    decorator = made if check.flag("enabled", enabled) else _Disabled()
    return decorator(name) if is_bare else decorator


_cache: dict[object, Region | _Disabled] = {}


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
    made = _make(name, "", color, color_id, sync, enabled)
    if name is None or isinstance(name, str):
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        _cache[key] = made
    return made


@overload
def func(name: _F, /) -> _F: ...
@overload
def func(
    name: str | None = None,
    color: str | int | None = None,
    color_id: int | None = None,
    sync: bool = False,
    enabled: bool = True,
) -> Callable[[_F], _F]: ...
def func(
    name: Any = None,
    color: str | int | None = None,
    color_id: int | None = None,
    sync: bool = False,
    enabled: bool = True,
) -> Any:
    """Time a function, method, generator function or coroutine function; its row reads `name()`.

    Use it bare (`@func`) or with `region`'s options. A generator is timed while it runs, one call for
    each value asked of it. A coroutine is timed from start to finish, its waits included, except while
    another annotated one runs.
    """
    return _make(name, "()", color, color_id, sync, enabled)
