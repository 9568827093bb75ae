"""Which rows of a tree are drawn, in which order, and with what branches before them."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from .._analysis.views import Item, Times, fold, summed
from .._record.model import View, file_and_line

_DEEPEST_INDENT = 12
# A root's child with this share is never dropped to save lines.
_MAIN_PART = 0.1
_SORT_KEYS: dict[str, Callable[[Item], float]] = {
    "total": lambda item: -item.times.total,
    "self": lambda item: -(item.times.own or 0),
    "calls": lambda item: -item.calls,
    "min": lambda item: -((item.row and item.row.min_ns) or 0),
    "max": lambda item: -((item.row and item.row.max_ns) or 0),
    "mean": lambda item: -item.times.total / (item.calls or 1),
    "memory": lambda item: -(item.peak_bytes or 0),
}


def outline(
    roots: Sequence[Item],
    view: View,
    whole_ms: float,
    *,
    compact: bool = False,
    show_self: bool = False,
    max_lines: int | None = None,
) -> list[tuple[Item, str, int]]:
    """Each row with its label and depth. With `compact`, similar siblings fold and small ones share a row.

    At the default view, smaller rows are dropped until the rest fit in `max_lines`.
    """
    size: Callable[[Item], float] = attrgetter("times.total")
    whole, sort_by = whole_ms, view.sort_by
    # In the order of memory, that is also what makes a row small. A tree without it keeps to time.
    if sort_by == "memory" and (whole_bytes := sum(root.peak_bytes or 0 for root in roots)):
        size, whole, show_self = _bytes, whole_bytes, False
    elif sort_by == "memory":
        sort_by = "total"
    least = view.min_pct * whole / 100
    main_part = max(least, _MAIN_PART * whole)
    sort_key = _SORT_KEYS.get(sort_by, lambda item: 0.0)
    pending = list(roots) if compact and view.min_pct else []
    for item in pending:
        item.children = fold(item.children)
        pending += [child for child in item.children if size(child) >= least]

    def shown_below(item: Item) -> list[Item]:
        ordered = sorted(item.children, key=sort_key)
        limit = min(least, main_part) if len(roots) == 1 and item is roots[0] else least
        shown = [child for child in ordered if size(child) >= limit]
        small = [child for child in ordered if size(child) < limit]
        # The names of rows under the limit are shown only if together they pass it.
        if shown and compact and small and sum(map(size, small)) >= least:
            shown.append(summed(small, is_rest=True))
        if shown and show_self and item.cpu.own and item.cpu.own >= limit:
            shown.append(Item("[self]", None, Times(item.cpu.own, item.cpu.own)))
        return shown

    roots = sorted(roots, key=sort_key)
    drawn = list(_draw(roots, shown_below, view.depth))
    if not max_lines or view.depth is not None or view.min_pct != View().min_pct:
        return drawn
    while len(drawn) > max_lines and 0 < least < whole:
        # Drawing is slow, so skip the limits that are sure to leave too many rows.
        sizes = sorted((size(item) for item, _, _ in drawn if item.row and not item.is_rest), reverse=True)
        least *= 1.4
        while len(sizes) > max_lines and least <= sizes[max_lines] and least < whole:
            least *= 1.4
        drawn = list(_draw(roots, shown_below, None))
    return drawn[: 3 * max_lines]


def _title(item: Item, *, starts_compiled: bool) -> str:
    if (row := item.row) and row.kind == "function" and row.source:
        return f"{item.name} ({file_and_line(row.source)})"
    return item.name + " [compiled]" * starts_compiled + " [fused]" * (item.is_fused and not item.is_rest)


def _bytes(item: Item) -> float:
    return item.peak_bytes or 0


def _draw(
    roots: Sequence[Item], shown_below: Callable[[Item], list[Item]], max_depth: int | None
) -> Iterator[tuple[Item, str, int]]:
    stack = [(item, "", "", 0, False) for item in reversed(roots)]
    while stack:
        item, branch, indent, depth, in_compiled = stack.pop()
        is_compiled = in_compiled or (item.row is not None and item.row.compiled)
        yield item, branch + _title(item, starts_compiled=is_compiled and not in_compiled), depth
        if depth and not depth % _DEEPEST_INDENT:
            indent = f"+{depth} "
        below = shown_below(item) if max_depth is None or depth < max_depth else []
        for child in reversed(below):
            fork, trunk = ("└─ ", "   ") if child is below[-1] else ("├─ ", "│  ")
            stack.append((child, indent + fork, indent + trunk, depth + 1, is_compiled))
