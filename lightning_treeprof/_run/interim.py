"""When the epoch so far is to be written: `report_every`."""

import math
from datetime import timedelta


class Interim:
    def __init__(self, period: timedelta | int | None, main_phase: str, now: int) -> None:
        self._period_ns = period.total_seconds() * 1e9 if isinstance(period, timedelta) else math.inf
        self._period_steps = period if isinstance(period, int) else math.inf
        self._main_phase = main_phase
        self.restart(now, 0)

    def restart(self, now: int, batches: int) -> None:
        """`batches` is the run's count in the main phase."""
        self.deadline, self._last_batch = now + self._period_ns, batches + self._period_steps

    def steps_left(self, phase: str, index: int) -> float:
        return self._last_batch - index if phase == self._main_phase else math.inf
