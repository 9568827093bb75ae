"""Step windows, as users describe them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from . import _checks as check


@dataclass(frozen=True, repr=False)
class Window:
    start: int
    stop: int
    _: KW_ONLY
    every: int | None = None
    unit: Literal["batch", "optimizer"] = "batch"
    phase: Literal["train", "val", "test", "predict"] = "train"
    ranks: Sequence[int] | Literal["all"] = (0,)

    def __post_init__(self) -> None:
        check.integer("start", self.start, 0)
        check.integer("stop", self.stop, self.start + 1)
        if self.every is not None:
            check.integer("every (start to start, without overlap)", self.every, self.stop - self.start)
        check.choice("unit", self.unit, ("batch", "optimizer"))
        check.choice("phase", self.phase, ("train", "val", "test", "predict"))
        if self.unit == "optimizer" and self.phase != "train":
            raise ValueError(check.complaint("phase", self.phase, "'train' when unit is 'optimizer'"))
        if self.ranks != "all":
            wrong = check.complaint("ranks", self.ranks, "'all' or a list of global ranks")
            if not isinstance(self.ranks, Sequence | set | frozenset):
                raise TypeError(wrong)
            if isinstance(self.ranks, str) or not self.ranks:
                raise ValueError(wrong)
            object.__setattr__(self, "ranks", tuple(check.integer("ranks", r, 0) for r in self.ranks))

    def __repr__(self) -> str:
        shown = [str(self.start), str(self.stop)]
        for name in self.__dataclass_fields__:
            if name not in ("start", "stop") and getattr(self, name) != getattr(type(self), name):
                shown.append(f"{name}={getattr(self, name)!r}")
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False, kw_only=True)
class Capture(Window):
    """Switch the CUDA profiler on for steps `start` to `stop - 1`, for Nsight to record.

    Steps count from 0 in this run, across epochs, within `phase`. `unit="optimizer"` counts only the
    batches that step an optimizer. `every` repeats the window, start to start. `exit_after` stops
    the run, on all ranks, when the window ends.
    """

    exit_after: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if check.flag("exit_after", self.exit_after) and self.every is not None:
            raise ValueError(check.complaint("every", self.every, "None when exit_after is True"))


@dataclass(frozen=True, repr=False, kw_only=True)
class Ops(Window):
    """Run torch's profiler for steps `start` to `stop - 1`, and hang operators under their modules.

    Steps count as in `Capture`. The flags add input shapes, Python stacks, memory allocated and
    freed, and FLOPs.
    """

    shapes: bool = False
    stacks: bool = False
    memory: bool = False
    flops: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("shapes", "stacks", "memory", "flops"):
            check.flag(name, getattr(self, name))


def repetition(window: Window, index: int) -> int | None:
    """Which repetition of the window holds step `index`, if any does."""
    if index < window.start:
        return None
    turn, offset = divmod(index - window.start, window.every) if window.every else (0, index - window.start)
    return turn if offset < window.stop - window.start else None


def refuse_overlaps(windows: Sequence[Window]) -> None:
    """Windows in different units or phases cannot be compared here; they are checked as they open."""
    for a, b in itertools.combinations(windows, 2):
        share_rank = "all" in (a.ranks, b.ranks) or set(a.ranks) & set(b.ranks)
        if share_rank and (a.phase, a.unit) == (b.phase, b.unit) and _overlap(a, b):
            raise ValueError(f"windows must not overlap, got {a!r} and {b!r}")


def _overlap(a: Window, b: Window) -> bool:
    if a.every and b.every:
        # Over all repetitions, the distance between two starts takes every value of one residue.
        period = math.gcd(a.every, b.every)
        offset = (b.start - a.start) % period
        return offset < a.stop - a.start or period - offset < b.stop - b.start
    once, other = (b, a) if a.every else (a, b)
    if repetition(other, once.start) is not None:
        return True
    next_start = other.start
    if other.every and next_start < once.start:
        next_start = once.start + (other.start - once.start) % other.every
    return once.start <= next_start < once.stop
