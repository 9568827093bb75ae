"""Gives each record what it needs of earlier epochs, so that it can be read alone."""

import dataclasses

from .._record.model import Earlier, Record
from .costs import CPU, CUDA, costs_of, ranked
from .rows import module_tree, ms

STEP = "step"
_ROWS_KEPT = 30


class History:
    def __init__(self) -> None:
        self._previous: Record | None = None

    def complete(self, record: Record) -> Record:
        previous = self._previous
        latest = module_tree(previous) if previous else None
        if latest is not None and record.find(record.phase, "sampled") is None:
            record = dataclasses.replace(record, latest=latest)
        steps = previous.find(record.phase, "steps") if previous else None
        if previous is None or steps is None:
            return record
        earlier = [Earlier(STEP, CPU, previous.epoch, steps.steps, steps.step_ms, ms(steps.rows[0].std_ns))]
        for clock in (CPU, CUDA):
            before = costs_of(previous, clock)
            for cost in ranked(costs_of(record, clock))[:_ROWS_KEPT] if before else ():
                if then := before.get(cost.name):
                    earlier.append(
                        Earlier(cost.name, clock, then.tree.epoch, then.steps, then.ms, then.std_ms)
                    )
                elif cost.tree.tree == "steps" or latest is not None:
                    earlier.append(Earlier(cost.name, clock, previous.epoch, steps.steps, 0.0, None))
        completed = dataclasses.replace(record, earlier=tuple(earlier))
        completed.memo.update(record.memo)
        return completed

    def remember(self, record: Record) -> None:
        if record.find(record.phase, "steps") and record.phase != "warmup":
            self._previous = record
