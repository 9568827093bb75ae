"""Whether a counted step stands for the others, and when to count again."""

import math
from collections import deque
from statistics import fmean
from typing import NamedTuple

from .count import Count

# How far a step may differ from the counted one, and how many of the sampled steps must be that close.
_TOLERANCE = 0.1
_ENOUGH = 0.75
_STEPS_KEPT, _COUNTS_KEPT = 64, 4


class Shape(NamedTuple):
    """All that an observed step shows of its amount of work."""

    inputs: tuple[tuple[int, ...], ...]  # of the outermost modules
    module_calls: int
    size: int | None  # the batch's tokens, or else its samples
    input_tokens: int | None

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.inputs)) or self.size or 1

    def is_like(self, other: "Shape") -> bool:
        """Whether it differs in the batch's size, if that is known, and in little else."""
        mine, theirs = (self.size, other.size) if self.size and other.size else (1, 1)
        return _is_near(self.elements / mine, other.elements / theirs) and _is_near(
            self.module_calls, other.module_calls
        )

    def is_part_of(self, other: "Shape") -> bool:
        """As a loader's last batch may be."""
        rest, other_rest = ([shape[1:] for shape in each.inputs] for each in (self, other))
        return self.elements < other.elements and (rest, self.module_calls) == (
            other_rest,
            other.module_calls,
        )


class Estimate(NamedTuple):
    work: Count
    shape: Shape
    # What to multiply the count by, for the mean sampled step and for the mean step.
    sampled_scale: float = 1.0
    scale: float = 1.0
    holds: bool = True


class Series:
    """The steps that step an optimizer, or those that do not."""

    def __init__(self) -> None:
        # Replaced whole, since any thread may read them.
        self.counts: tuple[tuple[Shape, Count], ...] = ()
        self._sampled: deque[Shape] = deque(maxlen=_STEPS_KEPT)
        self._is_of_earlier_epoch = False
        self._unmatched = 0
        self.is_outdated = True

    def add_count(self, shape: Shape, count: Count) -> None:
        self.counts = (*self.counts, (shape, count))[-_COUNTS_KEPT:]
        self._unmatched, self.is_outdated = 0, False

    def add_sample(self, shape: Shape) -> None:
        if self._is_of_earlier_epoch:
            self._sampled, self._is_of_earlier_epoch = deque(maxlen=_STEPS_KEPT), False
        self._sampled.append(shape)
        if self.counts:
            is_counted = any(shape == counted for counted, _ in self.counts)
            self._unmatched = 0 if is_counted else self._unmatched + 1
            self.is_outdated = self._unmatched > shape.is_part_of(self.counts[-1][0])

    def new_epoch(self) -> None:
        self._is_of_earlier_epoch = True

    @property
    def keeps_changing(self) -> bool:
        return len(self.counts) == _COUNTS_KEPT

    def estimate(self, mean_size: float | None) -> Estimate:
        """`mean_size` is over all the epoch's steps, where each tells its size."""
        counts, sampled = self.counts, list(self._sampled)
        shape, count = max(reversed(counts), key=lambda pair: sampled.count(pair[0]))
        scale = mean_size / shape.size if mean_size and shape.size else 1.0
        if all(other == shape for other in sampled):
            return Estimate(count, shape, 1.0, scale)
        alike = sum(other.is_like(shape) or other.is_part_of(shape) for other in sampled)
        rate = count.flops / (shape.size or 1)
        rates = [then.flops / (other.size or 1) for other, then in counts if other.is_like(shape)]
        if alike < _ENOUGH * len(sampled) or not all(_is_near(other, rate) for other in rates):
            return Estimate(count, shape, holds=False)
        return Estimate(count, shape, fmean(other.elements for other in sampled) / shape.elements, scale)


def _is_near(value: float, reference: float) -> bool:
    return abs(value - reference) <= _TOLERANCE * reference
