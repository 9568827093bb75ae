"""`func`: a row for each call of a function."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from .. import _checks as check
from . import colors
from .wrappers import function_name, timed

_F = TypeVar("_F", bound=Callable[..., Any])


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
    argb = colors.resolve(color, color_id)
    check.flag("sync", sync)
    check.flag("enabled", enabled)
    bare = callable(name) or isinstance(name, classmethod)
    given = None if bare or name is None else check.text("name", name)

    def decorate(function: _F) -> _F:
        row = f"{given or function_name(function)}()"
        return timed(function, row, argb, sync) if enabled else function

    return decorate(name) if bare else decorate
