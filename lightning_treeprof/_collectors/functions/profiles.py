"""What the timed steps say of a row's true time. A timed step is distorted, so it gives little but shares."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from .naming import Times, added, scaled
from .stacks import Origin

# Shares still hold for a row that has shrunk or grown by less than these.
_SHRUNK, _GROWN, _GROWN_LIBRARY = 0.4, 1.5, 3
_MOST = 0.8
# A row that varies by more than this share may have grown by a function that no timed step ran.
_STEADY, _GROWN_UNSTEADILY = 0.25, 1.1
# The median of so many timings stands for a row, so that one disturbed step does not count.
TIMINGS = 3
_MAX_PROFILES = 3


class Profile(NamedTuple):
    """A row in the steps in which it takes about `ns`. It can have several, if it does not always."""

    ns: float
    timings: tuple[Times, ...]
    times: Times
    # The part of `times` that waits for a GPU, which is what gives way when the row's time differs.
    waits: Times

    def is_like(self, ns: float) -> bool:
        return are_alike(self.ns, ns)

    @property
    def is_librarys(self) -> bool:
        ns = sum(ns for path, ns in self.times.items() if path and path[0].origin is Origin.LIBRARY)
        return ns > _MOST * sum(self.times.values())

    @property
    def users_ns(self) -> float:
        return sum(ns for path, ns in self.times.items() if path and path[0].origin is Origin.USER)


def are_alike(first_ns: float, second_ns: float) -> bool:
    return max(first_ns, second_ns) <= _GROWN * min(first_ns, second_ns)


def with_timing(profiles: Sequence[Profile], times: Times, waits: Times, usual_ns: float) -> list[Profile]:
    """The newest comes first. `usual_ns` is what the row takes in sampled steps."""
    ns = sum(times.values())
    ns = usual_ns if are_alike(ns, usual_ns) else ns
    timings = (times, *next((profile.timings for profile in profiles if profile.is_like(ns)), ()))[:TIMINGS]
    if len(timings) == TIMINGS:
        paths = {path for timing in timings for path in timing}
        times = {path: statistics.median(timing.get(path, 0) for timing in timings) for path in paths}
    others = (profile for profile in profiles if not profile.is_like(ns))
    return [Profile(ns, timings, times, waits), *others][:_MAX_PROFILES]


def estimate(profiles: Sequence[Profile], mean_ns: float, std_ns: float, usual_ns: float) -> Times:
    """A step's times in a row that has this mean and deviation. What is not known is left out."""
    nothing = Profile(0, (), {}, {})
    low = max((p for p in profiles if p.ns <= mean_ns), key=lambda p: p.ns, default=nothing)
    high = min((p for p in profiles if p.ns > mean_ns), key=lambda p: p.ns, default=None)
    if high is not None:
        share = (mean_ns - low.ns) / (high.ns - low.ns)
        # It is a mixture of the two only if it varies as that would, and has not just changed.
        varies = std_ns >= 0.5 * math.sqrt(share * (1 - share)) * (high.ns - low.ns)
        if varies and (low is not nothing or mean_ns < _SHRUNK * high.ns):
            return added(scaled(_fitted(low, low.ns), 1 - share), scaled(_fitted(high, high.ns), share))
    if near := next((p for p in profiles if _SHRUNK * p.ns <= mean_ns <= _GROWN * p.ns), None):
        is_steady = std_ns <= _STEADY * mean_ns or near.waits or near.is_librarys
        return _fitted(near, mean_ns if is_steady else min(mean_ns, _GROWN_UNSTEADILY * near.ns))
    # A library's loop does the same in every step, so a difference is that of the machine.
    if library := next(
        (p for p in (low, high) if p and p.is_librarys and mean_ns <= _GROWN_LIBRARY * p.ns), None
    ):
        return _fitted(library, mean_ns)
    # Most steps are as they were, and some do something else as well.
    return _fitted(low, low.ns) if low.is_like(usual_ns) else {}


def as_timed(profiles: Sequence[Profile], mean_ns: float, std_ns: float, usual_ns: float) -> Times:
    """`estimate` for a mean that is only that of a few samples, and so no truer than the timings."""
    profile = next((p for p in profiles if p.is_like(mean_ns) and len(p.timings) == TIMINGS), None)
    return profile.times if profile and not profile.waits else estimate(profiles, mean_ns, std_ns, usual_ns)


def _fitted(profile: Profile, ns: float) -> Times:
    times = profile.times
    if waits_ns := sum(profile.waits.values()):
        change = scaled(profile.waits, max(-1, (ns - sum(times.values())) / waits_ns))
        times = {path: max(0.0, part) for path, part in added(times, change).items()}
    return at_most(times, ns, fill=True)


def at_most(times: Times, ns: float, *, fill: bool = False) -> Times:
    whole_ns = sum(times.values())
    return scaled(times, ns / whole_ns) if whole_ns > ns or (fill and whole_ns) else times
