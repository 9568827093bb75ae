"""Sums of constant size per row, over many steps, and the report trees made from them."""

import math
from collections.abc import Container, Iterator, Sequence

from ..nodes import Node, Variation
from ..timeline import NEVER, Cells, cell_of


class Sum:
    __slots__ = ("self_ns", "self_squares", "total_ns", "total_squares", "calls", "min_ns", "max_ns")

    def __init__(self) -> None:
        self.self_ns = self.self_squares = self.total_ns = self.total_squares = self.calls = 0
        self.min_ns = NEVER
        self.max_ns = -1


class Tally:
    def __init__(self) -> None:
        self.steps = 0
        self.sums: dict[Node, Sum] = {}

    def add(self, cells: Cells) -> None:
        self.steps += 1
        sums = self.sums
        for node, cell in reversed(cells.items()):
            own = cell.self_ns
            total = own + cell.below_ns
            cell.below_ns = 0
            entry = sums.get(node) or sums.setdefault(node, Sum())
            entry.self_ns += own
            entry.self_squares += own * own
            entry.total_ns += total
            entry.total_squares += total * total
            entry.calls += cell.calls
            if node.parent is not None:
                cells[node.parent].below_ns += total
                if cell.min_ns < entry.min_ns:
                    entry.min_ns = cell.min_ns
                if cell.max_ns > entry.max_ns:
                    entry.max_ns = cell.max_ns
            else:
                entry.calls += 1
                entry.min_ns = min(entry.min_ns, total)
                entry.max_ns = max(entry.max_ns, total)


class Blend:
    """Tallies of different kinds of step, weighted by how often each kind really occurred."""

    def __init__(self, parts: Sequence[tuple[Tally, float]]) -> None:
        weight = sum(share for _, share in parts)
        self.steps = sum(tally.steps for tally, _ in parts)
        self._parts = [(tally.sums, share / weight / tally.steps) for tally, share in parts]

    def of(self, node: Node) -> tuple[float, Variation]:
        """Mean self time per step, and the row's variation."""
        own = own_squares = total = total_squares = 0.0
        low, high = NEVER, -1
        for sums, factor in self._parts:
            if entry := sums.get(node):
                own += entry.self_ns * factor
                own_squares += entry.self_squares * factor
                total += entry.total_ns * factor
                total_squares += entry.total_squares * factor
                if entry.min_ns < low:
                    low = entry.min_ns
                if entry.max_ns > high:
                    high = entry.max_ns
        std = self_std = None
        if self.steps > 1:
            unbias = self.steps / (self.steps - 1)
            std = round(math.sqrt(max(0.0, total_squares - total * total) * unbias))
            self_std = round(math.sqrt(max(0.0, own_squares - own * own) * unbias))
        return own, (low, high, std, self_std) if high >= 0 else (None, None, std, self_std)


class Histogram:
    """Step durations in buckets 0.5% wide, so that its size does not follow the number of steps."""

    _PER_E_FOLD = 200

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}

    def add(self, ns: int) -> None:
        bucket = int(math.log(ns + 1) * self._PER_E_FOLD)
        self.counts[bucket] = self.counts.get(bucket, 0) + 1

    def percentiles(self, low: int, high: int) -> dict[str, int]:
        """Nearest-rank percentiles, kept within the true extremes."""
        found: dict[str, int] = {}
        total, seen = sum(self.counts.values()), 0
        for bucket, count in sorted(self.counts.items()):
            seen += count
            for percent in (10, 50, 90, 95, 99):
                if seen * 100 >= total * percent:
                    middle = round(math.exp((bucket + 0.5) / self._PER_E_FOLD)) - 1
                    found.setdefault(f"p{percent}", min(high, max(low, middle)))
        return found


def without_modules(cells: Cells, into: Cells) -> Cells:
    """Add one step's cells to others, as a step that sees no modules would have had them."""
    for node, cell in cells.items():
        target = into.get(node.plain) or cell_of(into, node.plain)
        target.self_ns += cell.self_ns
        if not node.sampled_only:
            target.calls += cell.calls
            target.min_ns = min(target.min_ns, cell.min_ns)
            target.max_ns = max(target.max_ns, cell.max_ns)
    return into


def walk(root: Node, present: Container[Node]) -> Iterator[tuple[Node, int]]:
    """The present rows depth first, each with its parent's position in that order."""
    stack = [(root, -1)]
    position = 0
    while stack:
        node, parent = stack.pop()
        yield node, parent
        if node.children:
            stack += [(child, position) for child in reversed(node.children.values()) if child in present]
        position += 1
