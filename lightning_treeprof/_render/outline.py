"""Which rows of a tree are drawn, in which order, and with what branches before them."""

from collections.abc import Sequence
from typing import NamedTuple

from .._analysis.views import Item, Times, fold, sort_key, summed
from .._record.model import View

_DEEPEST_INDENT = 12


class Drawn(NamedTuple):
    item: Item
    label: str
    depth: int
    is_rest: bool  # stands for several rows too small to show


def outline(
    roots: Sequence[Item],
    view: View,
    whole_ms: float,
    *,
    on_gpu: bool = False,
    tidy: bool = False,
    show_self: bool = False,
    room: int | None = None,
) -> list[Drawn]:
    """With `tidy`, similar siblings fold and small ones share a row.

    At the default view, smaller rows are dropped until the rest fit in `room` lines.
    """
    least_ms = view.min_pct * whole_ms / 100
    pending = list(roots) if tidy and view.min_pct else []
    for item in pending:
        item.children = fold(item.children, on_gpu)
        pending += [child for child in item.children if child.lead(on_gpu).total >= least_ms]
    drawn = _draw(roots, view, least_ms, on_gpu, tidy, show_self)
    is_default = view.depth is None and view.min_pct == View().min_pct
    while room and is_default and len(drawn) > room and 0 < least_ms < whole_ms:
        least_ms *= 1.4
        drawn = _draw(roots, view, least_ms, on_gpu, tidy, show_self)
    return drawn[: 3 * room] if room and is_default else drawn


def _draw(
    roots: Sequence[Item], view: View, least_ms: float, on_gpu: bool, tidy: bool, show_self: bool
) -> list[Drawn]:
    key = sort_key(view.sort_by, on_gpu)
    drawn = []
    stack = [(item, "", "", 0, False) for item in sorted(roots, key=key)[::-1]]
    while stack:
        item, branch, indent, depth, is_rest = stack.pop()
        mark = " [compiled]" if item.row and item.row.compiled and not is_rest else ""
        drawn.append(Drawn(item, branch + item.name + mark, depth, is_rest))
        if view.depth is not None and depth >= view.depth:
            continue
        ordered = sorted(item.children, key=key)
        below = [(child, False) for child in ordered if child.lead(on_gpu).total >= least_ms]
        if below and tidy and (small := [child for child in ordered if child.lead(on_gpu).total < least_ms]):
            rest = summed(small, keep_children=False)
            # The names of rows under the limit are shown only if together they pass it.
            if len(small) > 1 and rest.lead(on_gpu).total >= least_ms:
                below.append((rest, True))
        if below and show_self and item.cpu.own and item.cpu.own >= least_ms:
            below.append((Item("[self]", None, cpu=Times(item.cpu.own, item.cpu.own)), False))
        if depth and not depth % _DEEPEST_INDENT:
            indent = f"+{depth} "
        for position, (child, rests) in reversed(list(enumerate(below))):
            fork, trunk = ("└─ ", "   ") if position == len(below) - 1 else ("├─ ", "│  ")
            stack.append((child, indent + fork, indent + trunk, depth + 1, rests))
    return drawn
