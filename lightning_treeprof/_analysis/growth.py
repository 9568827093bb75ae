"""Whether steps have become slower since the run began, and in which row."""

import statistics
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from .._record.model import TREND_WINDOW, Path, Record, StepTimes
from .functions import without_functions
from .metrics import Metrics

# A step must have grown by this share and this much, and one row must hold this much of the growth.
_LEAST_SHARE, _LEAST_US, _ROW_SHARE = 0.2, 1000, 0.6
# It is a shift if this much of the growth came between two neighbouring steps of the trend.
_SHIFT_SHARE = 0.7
_RUN = 3
# Warming up leaves at least this share of a row's first times.
_WARMED = 0.7
_CONTROL_SHARE = 0.25


class Growth(NamedTuple):
    """Milliseconds a step, in the run's first steps and in its latest."""

    was_ms: float
    now_ms: float
    first: StepTimes
    last: StepTimes
    # For a sudden change, the last step that was seen before it and the first after it.
    shift: tuple[StepTimes, StepTimes] | None
    # The row that holds it; None if all rows grew, as they do on a busier machine or with larger batches.
    path: Path | None = None
    row_was_ms: float = 0.0
    row_now_ms: float = 0.0
    excess_ms: float = 0.0  # of that row, in this epoch's mean step

    @property
    def steps(self) -> int:
        """For how long it has lasted."""
        return self.last.step - (self.shift[1] if self.shift else self.first).step

    @property
    def when(self) -> str:
        if self.shift is None:
            return f"since step {self.first.step:,}, in epoch {self.first.epoch}"
        before, after = self.shift
        steps = f"at step {after.step:,}" if after.step == before.step + 1 else f"by step {after.step:,}"
        return f"{steps}, in epoch {after.epoch}"


@lru_cache(maxsize=1)
def growth_of(record: Record) -> Growth | None:
    trend, metrics = record.trend, Metrics(record)
    if trend is None or metrics.steps is None or len(trend.steps) < 2 * TREND_WINDOW:
        return None
    if any(len(step.rows_us) != len(trend.paths) for step in trend.steps):
        return None
    steps, tree = trend.steps, without_functions(metrics.steps)
    lengths = [step.us for step in steps]
    was, now = _ends(lengths)
    # A host that starts ahead of the GPU is fast only until the launch queue is full.
    was = max(was, 1e3 * (metrics.gpu_ms or 0))
    least_us = max(_LEAST_US, _LEAST_SHARE * was)
    if now - was < least_us / 2:
        return None
    whole = Growth(was / 1e3, now / 1e3, steps[0], steps[-1], _shift(steps, lengths))
    # A run's first steps are often slow in all rows, which can hide that one of them grows.
    growth = whole if _has_risen(lengths) and now - was >= least_us else None
    series = {path: [step.rows_us[n] for step in steps] for n, path in enumerate(trend.paths)}
    ends = {path: _ends(times) for path, times in series.items() if path in tree.paths}
    if not ends:
        return growth
    path = max(ends, key=lambda path: ends[path][1] - ends[path][0])
    row_was, row_now = ends[path]
    # The row would have kept pace with the rest of the step anyway.
    rest_was, rest_now = _ends([step.us - us for step, us in zip(steps, series[path], strict=True)])
    change = rest_now / rest_was if rest_was > 0 else 1.0
    pace = max(1.0, change)
    if not _has_risen(series[path]) or row_now - pace * row_was < max(least_us, _ROW_SHARE * (now - was)):
        return growth
    shift = _shift(steps, series[path])
    start = row_was if shift else min(row_was, statistics.median(series[path][:_RUN]))
    # The mean also has the stalls, which are no growth.
    mean_ms = tree.ms(tree.rows[tree.paths.index(path)].self_ns)
    smooth_ms = _mean_without_spikes(record.epoch, steps, series[path]) / 1e3
    excess_ms = min(mean_ms, 1.1 * smooth_ms) - max(_WARMED, change) * start / 1e3
    # Waiting for a core falls mostly on the longest row, and may all have come late. Only a rest that is long
    # enough to have had its share can show that it did not.
    has_control = rest_was >= _CONTROL_SHARE * was and row_now >= 2 * pace * row_was
    if record.contention * tree.step_ms > excess_ms * (3 if has_control else 0.6):
        return growth
    return whole._replace(
        shift=shift, path=path, row_was_ms=row_was / 1e3, row_now_ms=row_now / 1e3, excess_ms=excess_ms
    )


def _ends(times: Sequence[int]) -> tuple[float, float]:
    return statistics.median(times[:TREND_WINDOW]), statistics.median(times[-_RUN - 2 :])


def _has_risen(times: Sequence[int]) -> bool:
    """Nearly every late step is slower than nearly every early one, which varying batches do not bring."""
    early, late = sorted(times[:TREND_WINDOW]), sorted(times[-TREND_WINDOW:])
    return late[1] > 1.1 * early[-2]


def _smoothed(times: Sequence[int]) -> list[float]:
    starts = (min(max(0, n - 1), len(times) - _RUN) for n in range(len(times)))
    return [statistics.median(times[start : start + _RUN]) for start in starts]


def _shift(steps: Sequence[StepTimes], times: Sequence[int]) -> tuple[StepTimes, StepTimes] | None:
    (was, now), smooth = _ends(times), _smoothed(times)
    at = max(range(1, len(steps)), key=lambda n: smooth[n] - smooth[n - 1])
    is_close = steps[at].step - steps[at - 1].step <= (steps[-1].step - steps[0].step) / 4
    is_sudden = is_close and smooth[at] - smooth[at - 1] >= _SHIFT_SHARE * (now - was)
    return (steps[at - 1], steps[at]) if is_sudden else None


def _mean_without_spikes(epoch: int, steps: Sequence[StepTimes], times: Sequence[int]) -> float:
    """Of one epoch. The steps that were not kept are taken to lie on a line between those that were."""
    points = [
        (step.step, us) for step, us in zip(steps, _smoothed(times), strict=True) if step.epoch == epoch
    ]
    if not points or points[-1][0] <= points[0][0]:
        return points[0][1] if points else 0.0
    area = sum((end - start) * (first + last) / 2 for (start, first), (end, last) in pairwise(points))
    return area / (points[-1][0] - points[0][0])
