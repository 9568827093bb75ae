"""When the epoch so far is to be written: `report_every`."""

import math
from datetime import timedelta


class Interim:
    def __init__(self, period: timedelta | int | None, main_phase: str, now: int) -> None:
        self._period_ns = period.total_seconds() * 1e9 if isinstance(period, timedelta) else math.inf
        self._period_steps = period if isinstance(period, int) else None
        self._main_phase = main_phase
        self.restart(now)

    def restart(self, now: int) -> None:
        self.deadline = now + self._period_ns
        self._steps = 0

    def count(self, phase: str, steps: int) -> None:
        if self._period_steps is None or phase == self._main_phase:
            self._steps += steps

    def quiet_ahead(self, limit: int) -> int:
        """How many of the `limit` steps after this one can begin without a report."""
        return limit if self._period_steps is None else min(limit, self._period_steps - self._steps - 1)

    def is_due(self, phase: str, now: int) -> bool:
        if self._period_steps is None:
            return self._steps > 0 and now >= self.deadline
        return self._steps >= self._period_steps and phase == self._main_phase
