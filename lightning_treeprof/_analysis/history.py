"""Gives each record what it needs of earlier epochs, so that it can be read alone."""

from itertools import islice

from msgspec import structs

from .._record.model import WHOLE_STEP, Earlier, Record
from .costs import CPU, CUDA
from .metrics import Metrics
from .rows import ms

_ROWS_KEPT = 30


class History:
    def __init__(self) -> None:
        self._previous: Metrics | None = None

    def complete(self, record: Record) -> Record:
        """Changes nothing here, so any thread may call it."""
        if (previous := self._previous) is None:
            return record
        if record.find(record.phase, "sampled") is None:
            record = structs.replace(record, latest=previous.sampled)
        if (steps := previous.record.find(record.phase, "steps")) is None:
            return record
        epoch, now = previous.record.epoch, Metrics(record)
        earlier = [Earlier(WHOLE_STEP, CPU, epoch, steps.steps, steps.step_ms, ms(steps.rows[0].std_ns))]
        for clock in (CPU, CUDA):
            before = previous.costs(clock)
            for key, cost in islice(now.costs(clock).items(), _ROWS_KEPT) if before else ():
                if then := before.get(key):
                    earlier.append(Earlier(key, clock, then.tree.epoch, then.steps, then.ms, then.std_ms))
                elif cost.tree.tree == "steps" or previous.sampled:
                    earlier.append(Earlier(key, clock, epoch, steps.steps, 0.0, None))
        return structs.replace(record, earlier=tuple(earlier))

    def remember(self, record: Record) -> None:
        if record.find(record.phase, "steps") and record.phase != "warmup":
            self._previous = Metrics(record)
