"""Adds up many ordinary steps at once. Most steps make the same marks in the same order, so the rows
are worked out once for that order, and the times go through in columns.
"""

from collections.abc import Iterable, Sequence
from operator import mul, sub

from ..nodes import Node, Shape
from ..timeline import Frame, Timeline, Token
from .tally import Sum, Tally

_Column = Sequence[int]
# A step's index, its times (start, marks, end), whether it stepped an optimizer, and its samples.
TapedStep = tuple[int, list[int], bool, int | None]


class Pattern:
    """One order of marks: who owns each gap between them, and which gaps make up each call."""

    def __init__(self, shape: Shape, tokens: Sequence[Token]) -> None:
        timeline = Timeline(lambda: 0, shape)
        self._owners = [shape.root]
        calls: dict[Frame, list[int]] = {}
        for gap, token in enumerate(tokens, 1):
            timeline.play(token, 0)
            frame = timeline.top
            self._owners.append(owner := frame.node)
            while frame is not timeline.base:
                calls.setdefault(frame, []).extend([gap] * frame.node.is_above(owner))
                frame = frame.up
        self.is_balanced = timeline.top is timeline.base
        self.calls = len(calls)
        self._calls = [(frame.node, tuple(gaps)) for frame, gaps in calls.items()]
        self._rows = [
            (
                node,
                tuple(gap for gap, owner in enumerate(self._owners) if owner is node),
                tuple(gap for gap, owner in enumerate(self._owners) if node.is_above(owner)),
            )
            for node in timeline.cells
        ]
        self._calls.append((shape.root, tuple(range(len(self._owners)))))

    def add(self, steps: Sequence[Sequence[int]], tally: Tally) -> None:
        """Each step is its start, the times of its marks, and its end."""
        times = list(zip(*steps, strict=True))
        columns: dict[tuple[int, ...], _Column] = {
            (gap,): list(map(sub, times[gap + 1], times[gap])) for gap in range(len(self._owners))
        }
        columns[()] = [0]

        def column(gaps: tuple[int, ...]) -> _Column:
            if gaps not in columns:
                columns[gaps] = list(map(sum, zip(*(columns[gap,] for gap in gaps), strict=True)))
            return columns[gaps]

        tally.steps += len(steps)
        for node, own_gaps, all_gaps in self._rows:
            entry = tally.sums.get(node) or tally.sums.setdefault(node, Sum())
            own = _moments(column(own_gaps))
            total = own if own_gaps == all_gaps else _moments(column(all_gaps))
            entry.self_ns += own[0]
            entry.self_squares += own[1]
            entry.total_ns += total[0]
            entry.total_squares += total[1]
        for node, gaps in self._calls:
            entry, lengths = tally.sums[node], column(gaps)
            entry.calls += len(steps)
            entry.min_ns = min(entry.min_ns, *lengths)
            entry.max_ns = max(entry.max_ns, *lengths)

    def self_times(self, step: Sequence[int]) -> dict[Node, int]:
        return {node: sum(step[gap + 1] - step[gap] for gap in gaps) for node, gaps, _ in self._rows}


def _moments(column: _Column) -> tuple[int, int]:
    return sum(column), sum(map(mul, column, column))


class Patterns:
    """The orders of marks that have come up more than once."""

    _KEPT = 32
    _LONGEST = 400

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._known: dict[tuple[Token, ...], Pattern | None] = {}

    def find(self, tokens: Iterable[Token]) -> Pattern | None:
        key = tuple(tokens)
        pattern = self._known.get(key)
        if pattern is None and len(key) <= self._LONGEST:
            if key in self._known:
                pattern = self._known[key] = Pattern(self._shape, key)
            else:
                if len(self._known) >= self._KEPT:
                    self._known.clear()
                self._known[key] = None
        return pattern if pattern is not None and pattern.is_balanced else None
