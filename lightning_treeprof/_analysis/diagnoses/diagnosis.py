"""What a rule gives."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..._record.model import Path, Tree
from ..metrics import Metrics


class Place(NamedTuple):
    """The row to look at."""

    phase: str
    tree: str
    path: Path

    @classmethod
    def of(cls, tree: Tree, index: int = 0) -> "Place":
        return cls(tree.phase, tree.tree, tree.paths[index])

    def contains(self, other: "Place") -> bool:
        return self.phase == other.phase and other.path[: len(self.path)] == self.path


class Gain(NamedTuple):
    """In percent of the epoch's wall time."""

    pct: float
    low_pct: float
    high_pct: float


class Diagnosis(NamedTuple):
    cause: str
    # A sentence each: what is wrong, what was measured, and what to try.
    title: str
    evidence: str
    fix: str
    place: Place
    gain: Gain | None
    source: str | None = None  # in the user's own code
    # The causes that, within its place, are only symptoms of this one.
    explains: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        gain = self.gain
        return {
            **{name: getattr(self, name) for name in ("cause", "title", "evidence", "fix", "source")},
            "gain_pct": gain.pct if gain else None,
            "gain_range_pct": (gain.low_pct, gain.high_pct) if gain else None,
            **self.place._asdict(),
        }


Rule = Callable[[Metrics], Iterable[Diagnosis]]
