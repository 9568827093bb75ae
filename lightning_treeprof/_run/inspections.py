"""Which steps to lend to collectors that would distort a sample."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from .._collectors.base import Collector, Need
from .._events.step import Step

# None comes before the run has had this many steps, so that a short run keeps all its times.
_SETTLED_STEPS = 8
# A collector that takes times has at most one in this many of a loop's steps. Few jobs have this period.
_TIMING_GAP = 7
# After a collector's free ones, each waits until it costs no more than this share of the run.
_SHARES = {Need.URGENT: 0.001, Need.REFRESH: 0.0001}
# The step is also lost to the statistics, so it is never taken to cost less than this share of itself.
_LEAST_COST_SHARE = 0.2


@dataclass(slots=True)
class _Account:
    """Of one collector, in the steps of one loop that step an optimizer or in those that do not."""

    due_at: float = math.inf
    taken: int = 0
    last_at: int = 0
    last_cost_ns: float = 0.0


class Inspections:
    def __init__(self, collectors: Sequence[Collector], warmup_steps: int) -> None:
        self._collectors = collectors
        self._warmup_steps = warmup_steps
        self._accounts: defaultdict[tuple[str, bool], defaultdict[Collector, _Account]] = defaultdict(
            lambda: defaultdict(_Account)
        )

    def in_warmup(self, step: Step) -> tuple[Collector, ...]:
        """The last warm-up step is booked apart anyway. The first shows set-up, and no optimizer state."""
        if step.phase == "warmup" and not step.index:
            return tuple(collector for collector in self._collectors if collector.wants_first_step())
        is_last = step.phase == "warmup" and 0 < step.index == self._warmup_steps - 1
        return tuple(collector for collector in self._collectors if collector.only_counts and is_last)

    def due(self, step: Step, expects_optimizer: bool, steps_so_far: int) -> tuple[Collector, ...]:
        """Collectors that only count can share a step. One that takes times has it alone."""
        if steps_so_far < _SETTLED_STEPS or step.phase != step.loop:
            return ()
        accounts = self._accounts[step.loop, expects_optimizer]
        due = [collector for collector, account in accounts.items() if account.due_at <= step.start_ns]
        timing = [c for c in due if step.index >= _SETTLED_STEPS + _TIMING_GAP * accounts[c].taken]
        return tuple([collector for collector in due if collector.only_counts] or timing[:1])

    def next_at(self, loop: str) -> float:
        accounts = (*self._accounts[loop, True].values(), *self._accounts[loop, False].values())
        return min((account.due_at for account in accounts), default=math.inf)

    def step_done(self, step: Step, expected_optimizer: bool, cost_ns: float) -> None:
        """After a sampled or inspected step, which is when collectors learn what they lack."""
        accounts = self._accounts[step.loop, expected_optimizer]
        for collector in self._collectors:
            account = accounts[collector]
            if collector in step.inspectors:
                account.taken, account.last_at = account.taken + 1, step.end_ns
                account.last_cost_ns = max(cost_ns, _LEAST_COST_SHARE * (step.end_ns - step.start_ns))
            if (need := collector.wants_inspection(step)) is Need.NONE:
                account.due_at = math.inf
            elif need is Need.URGENT and account.taken < collector.free_inspections:
                account.due_at = 0
            else:
                account.due_at = account.last_at + account.last_cost_ns / _SHARES[need]
