"""The functions that run now and then: in slow steps, and in stretches that are no ordinary step."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..._events.active import RunLog
from ..._events.call_tree import Node
from ..._events.stats import Stats, Timings, merge
from ..._events.step import Step
from ..._events.totals import Totals
from ..._record.model import SlowRow
from .call_sites import CallSites
from .naming import Times, added, is_own, own_function, paths_of, scaled
from .profiles import at_most
from .sampler import Key, StackSampler
from .stacks import Place, Stack, outwards
from .steady import rows_around

# The sampler cannot resolve less.
LEAST_NS = 5_000_000
# A row's slow steps are watched for if they take this share of the time. A single short one may be noise.
_LEAST_SHARE, _STALL_NS = 0.03, 15_000_000
_FIRST_WATCH_STEPS = 120
# Naming a slow step's function is worth this share of what the step wastes.
_WORTH = 0.03
_SAMPLES_A_SLOW_STEP, _SAMPLES_A_PERIOD = 12, 120
# So many of a row's slow steps are sampled in an epoch.
_WATCHED_SLOW_STEPS = 3
# Samples that cover this much of a time stand for all of it.
_MOST = 0.8
_MAX_STEPS_KEPT, _MAX_ROWS_KEPT = 100, 10

Stacks = dict[Node, Counter[Stack]]


class _Slow(NamedTuple):
    """The steps of an epoch in which one row was slow."""

    number: int = 0
    self_ns: int = 0
    steps: tuple[int, ...] = ()
    steps_us: tuple[int, ...] = ()  # the excess of each
    sampled: int = 0

    def excess_ns(self, stats: Stats, node: Node) -> int:
        """Over what the row takes in the other steps."""
        others_ns, others = stats.rows[node].self_ns - self.self_ns, stats.steps - self.number
        return max(0, self.self_ns - self.number * others_ns // others) if others > 0 <= others_ns else 0


class _Sampled(NamedTuple):
    """What was seen of this much excess. A step that was not watched is seen only once it is overdue."""

    times: Times
    excess_ns: int
    is_whole: bool


class RareFunctions:
    """A slow step's excess is known exactly, row by row. Samples of some such steps say whose it is.

    Its dictionaries are replaced and never changed, so that any thread may read them.
    """

    def __init__(self, log: RunLog, sampler: StackSampler, sites: CallSites) -> None:
        self._places = Place()
        self._loop: Stack = ()
        self._log = log
        self._sampler = sampler
        self._sites = sites
        self._slow: dict[tuple[str, Node], _Slow] = {}
        self._sampled: dict[tuple[str, Node], _Sampled] = {}
        self._last_step: dict[tuple[str, Node], int] = {}
        # This epoch's samples of steps that came to nothing, and of a sole step.
        self._uncounted: Counter[Key] = Counter()
        self._sole: dict[Key, int] = {}

    def note_loop(self) -> None:
        """The functions that are running now are around every row."""
        self._loop = self._places.leading_to(outwards(sys._getframe())).stack

    def add_slow_step(self, step: Step, timings: Timings, totals: Totals) -> None:
        self._sampler.end_step(step)
        samples = self._sampler.take(between=False)
        mine = {key: ns for key, ns in samples.items() if key.step is step}
        if not step.counted:
            self._uncounted = self._uncounted + Counter({k._replace(step=None): ns for k, ns in mine.items()})
            return
        was_watched = self._sampler.is_watching
        stats, stacks = totals.phases[step.phase].stats, by_row(mine)
        others = {key: ns for key, ns in samples.items() if key.step and key.step.phase == step.phase}
        others = {key: ns for key, ns in others.items() if key.step is not step}
        for node, timing in merge(timings, {}, without_modules=True).items():
            if timing.self_ns < LEAST_NS or node.label.kind in ("profiler", "compile"):
                continue
            old = self._slow.get(key := (step.phase, node), _Slow())
            new = old._replace(number=old.number + 1, self_ns=old.self_ns + timing.self_ns)
            excess_ns = new.excess_ns(stats, node) - old.excess_ns(stats, node)
            if stats.steps == 1:  # An epoch's first step has only earlier epochs to be held against.
                excess_ns = timing.self_ns - round(self._sampler.usual_ns.get(step.phase, timing.self_ns))
            if excess_ns < max(LEAST_NS, 0.1 * (step.end_ns - step.start_ns)):
                continue
            is_whole = was_watched and node in stacks and stacks[node].total() >= _MOST * excess_ns
            if node in stacks:
                self._sites.note(step.phase, node.name, stacks[node].items(), totals.epoch)
                found = _Sampled(self._unusual(node, stacks[node], others), excess_ns, is_whole)
                self._add_sampled(key, found, is_first=not old.sampled)
            new = new._replace(
                steps=(*old.steps, step.index)[:_MAX_STEPS_KEPT],
                steps_us=(*old.steps_us, excess_ns // 1000)[:_MAX_STEPS_KEPT],
                sampled=old.sampled + is_whole,
            )
            self._slow = self._slow | {key: new}
            self._plan_watch(key, excess_ns, totals.mean_step_ns(step.phase) or 0)

    def _unusual(self, node: Node, stacks: Counter[Stack], others: dict[Key, int]) -> Times:
        """What the row also runs in the other steps is no part of the excess."""
        steps, usual = len({key.step for key in others}), self._paths(node, by_row(others).get(node, {}))
        return {
            path: ns - usual_ns
            for path, ns in self._paths(node, stacks).items()
            if (usual_ns := usual.get(path, 0) / (steps or 1)) < ns / 2
        }

    def _add_sampled(self, key: tuple[str, Node], new: _Sampled, *, is_first: bool) -> None:
        old = self._sampled.get(key)
        if old and old.is_whole and not new.is_whole and not is_first:
            return
        if old and old.is_whole and not is_first:
            new = _Sampled(added(old.times, new.times), old.excess_ns + new.excess_ns, True)
        self._sampled = self._sampled | {key: new}

    def _plan_watch(self, key: tuple[str, Node], excess_ns: int, step_ns: float) -> None:
        log, sampler = self._log, self._sampler
        is_repeat = key in self._last_step
        gap, self._last_step[key] = log.steps - self._last_step.get(key, 0), log.steps
        if self._slow[key].sampled >= _WATCHED_SLOW_STEPS:
            if self._slow[key].sampled == _WATCHED_SLOW_STEPS:
                sampler.end_watch()
        elif excess_ns > _LEAST_SHARE * gap * step_ns and (is_repeat or excess_ns > _STALL_NS):
            sampler.allow_watching(round(_WORTH * excess_ns))
            interval_ns = max(excess_ns / _SAMPLES_A_SLOW_STEP, gap * step_ns / _SAMPLES_A_PERIOD)
            sampler.watch(key[0], max(_FIRST_WATCH_STEPS, 4 * gap), round(interval_ns))

    def _paths(self, node: Node, stacks: Mapping[Stack, int]) -> Times:
        """A sample does not say where its row began: inside the last function that is an outer row's own."""
        owns = [own_function(row) for row in rows_around(node)]
        outer = {name for own in owns[1:] for name in own if ":" in name} | (owns[0] & {"forward"})
        times: Times = {}
        for stack, ns in stacks.items():
            depth = max((n for n, function in enumerate(stack, 1) if is_own(function, outer)), default=0)
            around = stack[:depth] or self._loop
            times = added(times, paths_of({stack: ns}, around, owns[0], names_loop=node.parent is None))
        return times

    def in_slow_steps(self, phase: str, stats: Stats, node: Node) -> tuple[int, Times]:
        """The row's excess in this epoch's slow steps, and as much of it as is known by function."""
        slow = self._slow.get((phase, node))
        excess_ns = slow.excess_ns(stats, node) if slow else 0
        if (sampled := self._sampled.get((phase, node))) is None:
            return excess_ns, {}
        times = scaled(sampled.times, excess_ns / sampled.excess_ns)
        return excess_ns, at_most(times, excess_ns, fill=sum(times.values()) >= _MOST * excess_ns)

    def slow_ns(self, phase: str, node: Node) -> float:
        """What the row takes in a slow step."""
        slow = self._slow.get((phase, node))
        return slow.self_ns / slow.number if slow else 0

    def slow_rows(self, totals: Totals) -> tuple[SlowRow, ...]:
        rows = []
        for (name, node), slow in self._slow.items():
            if (phase := totals.phases.get(name)) and node in phase.stats.rows:
                excess_ns, times = self.in_slow_steps(name, phase.stats, node)
                path = max(times, key=times.__getitem__, default=())
                function, source = (path[-1].name, path[-1].source) if path else (None, None)
                rows.append(
                    SlowRow(
                        name, node.name, slow.number, excess_ns, slow.steps, function, source, slow.steps_us
                    )
                )
        return tuple(sorted(rows, key=lambda row: -row.excess_ns)[:_MAX_ROWS_KEPT])

    def end_observed_step(self, step: Step) -> None:
        """Only a block that never ended a batch is still `sole`."""
        if step.sole:
            self._sampler.end_step(step)
            self._sole = {
                key: ns for key, ns in self._sampler.take(between=False).items() if key.step is step
            }
        elif not self._sampler.is_watching:
            self._sampler.take(between=False)

    def sole(self, phase: str) -> dict[Key, int]:
        return {key: ns for key, ns in self._sole.items() if key.step and key.step.phase == phase}

    def between(self) -> dict[Key, int]:
        samples = {key: ns for key, ns in self._sampler.samples.copy().items() if key.step is None}
        return Counter(samples) + self._uncounted

    def fitted(
        self, samples: Mapping[Key, int], self_ns: Mapping[Node, int], *, with_modules: bool = False
    ) -> Iterator[tuple[Node, Times]]:
        """Each row's samples, if they cover most of its true time."""
        for node, stacks in by_row(samples, with_modules).items():
            if (true_ns := self_ns.get(node, 0)) >= LEAST_NS and stacks.total() >= true_ns / 2:
                yield node, at_most(self._paths(node, stacks), true_ns, fill=stacks.total() > _MOST * true_ns)

    def new_epoch(self) -> None:
        self._slow, self._uncounted, self._sole = {}, Counter(), {}
        self._sampler.take(between=True)


def by_row(samples: Mapping[Key, int], with_modules: bool = False) -> Stacks:
    stacks: Stacks = {}
    for key, ns in samples.items():
        stacks.setdefault(key.node if with_modules else key.node.unsampled, Counter())[key.place.stack] += ns
    return stacks
