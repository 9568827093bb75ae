"""Durations, settings and names as a diagnosis writes them."""

import math
import re
from typing import NamedTuple

from ..._figures import number
from ..._record.model import Tree

_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\][Ll]ib[/\\]python\d|^<frozen ")
# These pass a call on, and say nothing of what it does.
_PLUMBING = re.compile(r"next\(|_\w+\.(__next__|_next_data|fetch)$|\w*OpOverload\w*\.__call__")
# Of a row's time: what its costliest part must have to be named, and what one inside that must have of it.
_LEAST_SHARE, _MOST = 0.3, 0.7


class Culprit(NamedTuple):
    name: str
    share: float
    source: str | None  # in the user's own code

    def __str__(self) -> str:
        return f"{min(1.0, self.share):.0%} of it in {short(self.name, 40)}"


def culprit_in(tree: Tree, index: int) -> Culprit | None:
    """The function or region that best explains a row's time."""
    costliest: dict[int, int] = {}
    for child, row in enumerate(tree.rows):
        is_largest = tree.cpu_ns[child] >= tree.cpu_ns[costliest.get(row.parent, child)]
        if is_largest and row.kind in ("function", "region"):
            costliest[row.parent] = child
    whole, found, source = tree.cpu_ns[index], index, None
    while (inner := costliest.get(found)) is not None and tree.cpu_ns[inner] >= _LEAST_SHARE * whole > 0:
        if found != index and tree.cpu_ns[inner] < _MOST * tree.cpu_ns[found]:
            break
        found, source = inner, users(tree.rows[inner].source) or source
    name = tree.rows[found].name
    return (
        None if found == index or _PLUMBING.match(name) else Culprit(name, tree.cpu_ns[found] / whole, source)
    )


def users(source: str | None) -> str | None:
    """None for a line of Python's or of an installed package."""
    return None if source is None or _LIBRARY.search(source) else source


def duration(ns: float) -> str:
    if ns >= 1e9:
        return f"{number(ns / 1e9)} s"
    return f"{ns / 1e6:.0f} ms" if ns >= 1e8 else f"{number(ns / 1e6)} ms"


def short(name: str, width: int) -> str:
    return name if len(name) <= width else f"{name[: width - 3]}..."


def less_often(now: float, cost_ns: float, wall_ns: float, share: float) -> int:
    """A round interval, at least twice the one `now`, at which a cost is within `share` of the rest."""
    least = max(2.0, now * min(1000.0, max(2.0, cost_ns / share / max(1.0, wall_ns - cost_ns))))
    unit = 10 ** math.floor(math.log10(least))
    return int(next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= least))
