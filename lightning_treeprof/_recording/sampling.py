"""Which steps to sample, so that the whole cost of profiling stays within the budget."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from .._record.model import STEP_PHASES

_AIM = 0.7
_GOLDEN = 0.6180339887498949
_FIRST_SAMPLES = 3
# An epoch of a second gets a sample: early if the last epoch was as long, or else just before it gets there.
_LONG_EPOCH_NS = 1_000_000_000
# Even an early one waits some steps, in which a GPU builds up the backlog that hides a sample's cost.
_RUN_UP_STEPS = 8
# A shorter epoch gets one too once its steps prove slower than those of the last sampled epoch.
SLOWER_STEPS = 5
_SLOWER_FACTOR, _SLOWER_NS = 1.15, 1_000_000


class Mode(Enum):
    HOST = "host"  # sees modules
    HELD = "held"  # also holds the GPU, to time it


@dataclass
class _Lane:
    """The steps of one phase that are expected to step an optimizer, or those that are not."""

    index: int = 0
    taken: int = 0
    taken_this_epoch: int = 0
    epoch_start: int = 0
    run_up: int = 0
    step_ns: float = 0.0
    sampled_step_ns: float = 0.0
    slower_steps: int = 0
    forcing: bool = False
    costs: dict[Mode, float] = field(default_factory=dict)
    due: list[Mode] = field(default_factory=list)

    @property
    def slow_ns(self) -> float:
        return max(_SLOWER_FACTOR * self.sampled_step_ns, self.sampled_step_ns + _SLOWER_NS)


class Quiet(NamedTuple):
    """The steps to come that are sure not to be samples."""

    steps: int
    span_ns: float = math.inf
    slow_ns: float = math.inf  # unless `SLOWER_STEPS` in a row take longer than this
    slower_steps: int = 0


class Sampler:
    def __init__(self, max_overhead: float, every_n_steps: int | None) -> None:
        self.forced = 0
        self._budget = _AIM * max_overhead
        self._period = every_n_steps
        self._lanes: defaultdict[tuple[str, bool], _Lane] = defaultdict(_Lane)
        self._lane = _Lane()
        self._phase = ""
        self._elapsed_ns = self._last_epoch_ns = 0
        # This epoch's training steps so far, and all else in the last epoch.
        self._trained_ns = self._rest_ns = 0
        self._spent_ns = self._sample_cost_ns = 0.0
        self._accumulated = 0
        self._accumulation = 0

    def begin(self, phase: str, *, last: bool = False) -> None:
        expects_optimizer = phase != "train" or self._accumulated + 1 >= self._accumulation or last
        self._lane = self._lanes[phase, expects_optimizer]
        self._phase = phase

    def quiet_ahead(self, limit: int) -> Quiet:
        """Of the `limit` steps after this one."""
        phase, span_ns, slow_ns, slower_steps = self._phase, math.inf, math.inf, 0
        if self._period is None and phase not in STEP_PHASES:
            return Quiet(limit)
        for expects in (True, False) if phase == "train" and self._accumulation > 1 else (True,):
            lane = self._lanes[phase, expects]
            start = lane.index + (lane is self._lane)
            if self._period is not None:
                limit = min(limit, -start % self._period)
                continue
            if lane.due or self._is_owed(lane):
                return Quiet(0)
            if phase == "train" and not lane.taken_this_epoch:
                span_ns = min(span_ns, self._until_long_ns(lane))
                slow_ns, slower_steps = min(slow_ns, lane.slow_ns), max(slower_steps, lane.slower_steps)
                if self._last_epoch_ns >= _LONG_EPOCH_NS:
                    limit = min(limit, max(0, lane.epoch_start + lane.run_up - start))
            rate = self._rate(lane)
            limit = next((ahead for ahead in range(limit) if ((start + ahead) * _GOLDEN) % 1 < rate), limit)
        return Quiet(limit, span_ns, slow_ns, slower_steps)

    def wants(self, phase: str, *, first: bool, last: bool) -> bool:
        """Start a step, and say whether it is to be sampled. `first` and `last` are within its loop."""
        self.begin(phase, last=last)
        lane = self._lane
        if self._period is not None:
            return lane.index % self._period == 0
        if phase not in STEP_PHASES:
            return False
        if first and not last:
            return False
        return bool(lane.due) or self._is_owed(lane) or (lane.index * _GOLDEN) % 1 < self._rate(lane)

    def _is_owed(self, lane: _Lane) -> bool:
        if lane.taken < _FIRST_SAMPLES:
            return True
        if self._phase != "train" or lane.taken_this_epoch:
            return False
        if self._last_epoch_ns >= _LONG_EPOCH_NS and lane.index - lane.epoch_start >= lane.run_up:
            return True
        return self._until_long_ns(lane) <= 0 or lane.slower_steps >= SLOWER_STEPS

    def _until_long_ns(self, lane: _Lane) -> float:
        """How long the epoch can go on before the steps of a sample would take it past a second."""
        steps = max(2, self._accumulation) + 0.5
        return _LONG_EPOCH_NS - self._rest_ns - self._trained_ns - steps * lane.step_ns

    def _rate(self, lane: _Lane) -> float:
        cost = sum(lane.costs.values())
        if not cost or not self._elapsed_ns:
            return 1.0
        # What is left for samples once the marks of every step and the writing are paid for.
        spare = self._budget * self._elapsed_ns - (self._spent_ns - self._sample_cost_ns)
        # Floors can overspend; the rate falls to nothing as the debt reaches two samples.
        solvency = min(1.0, 1 + (spare - self._sample_cost_ns) / (2 * cost))
        return max(0.0, spare) / self._elapsed_ns * lane.step_ns / cost * solvency

    def mode(self, *, can_hold: bool, last: bool, alone: bool) -> Mode:
        """How to take the wanted sample. On a GPU it is two steps, since holding distorts host times."""
        lane = self._lane
        if not can_hold or self._phase not in STEP_PHASES:
            lane.due = [Mode.HOST]
        elif alone:
            lane.due = [Mode.HELD]
        elif self._period is not None:
            lane.due = [Mode.HELD if lane.taken % 2 else Mode.HOST]
        elif not lane.due:
            lane.due = [Mode.HELD] if 0 < lane.taken < _FIRST_SAMPLES else [Mode.HOST, Mode.HELD]
        if last and self._period is None:
            del lane.due[:-1]
        return lane.due[0]

    def spend(self, ns: float) -> None:
        """Count any cost of profiling, a sample's included."""
        self._spent_ns += ns

    def done(self, ns: int, stepped: bool, *, ordinary: bool) -> None:
        """End a step that took `ns`."""
        lane = self._lane
        lane.index += 1
        self._elapsed_ns += ns
        if self._phase in ("train", "warmup"):
            self._trained_ns += ns
            self._accumulated += 1
            if stepped:
                self._accumulation, self._accumulated = max(self._accumulation - 1, self._accumulated), 0
        if ordinary:
            if not lane.taken_this_epoch:
                lane.slower_steps = lane.slower_steps + 1 if ns > lane.slow_ns else 0
            lane.step_ns += (ns - lane.step_ns) * (0.1 if lane.step_ns else 1)

    def took(self, mode: Mode, cost_ns: float) -> None:
        """The step that just ended was a sample."""
        lane = self._lane
        self.forced += self._period is None and (self._is_owed(lane) or lane.forcing)
        lane.forcing = self._is_owed(lane) and len(lane.due) > 1
        lane.taken += 1
        lane.taken_this_epoch += 1
        del lane.due[:1]
        self._sample_cost_ns += cost_ns
        # The first sample also builds the tree, so later ones weigh more.
        lane.costs[mode] = 0.3 * lane.costs.get(mode, cost_ns) + 0.7 * cost_ns

    def forget_sample(self) -> None:
        """The step that just ended was a sample, but of warm-up, which shows nothing about the rest."""
        self._lane.due.clear()
        self._lane.index = 0 if self._phase == "train" else self._lane.index
        self._lane.step_ns = 0.0

    @property
    def typical_step_ns(self) -> float:
        return self._lane.step_ns

    def new_epoch(self, last_wall_ns: int) -> None:
        self._last_epoch_ns, self._rest_ns = last_wall_ns, max(0, last_wall_ns - self._trained_ns)
        self.forced = self._trained_ns = 0
        for lane in self._lanes.values():
            if lane.taken_this_epoch:
                lane.sampled_step_ns = lane.step_ns
            lane.taken_this_epoch = lane.slower_steps = 0
            lane.run_up = min(_RUN_UP_STEPS, (lane.index - lane.epoch_start) // 4)
            lane.epoch_start = lane.index
            lane.due.clear()
