"""Which of a loader's batches to time, so that its workers and the main process stay within the budget."""

from enum import Enum

from ..._options import Options

# Shares of `max_overhead`: of the workers' time for rows and for functions, and of the main process's time.
# They leave room for what a worker cannot measure, such as the page faults that follow a timed batch.
_ROWS_SHARE, _FUNCTIONS_SHARE, _MAIN_SHARE = 0.15, 0.075, 0.05
# What a timed batch costs the main process: sending the order, and taking in the result.
_MAIN_NS = 300_000
# Timed whatever they cost, as is one in each later pass or epoch.
_FIRST_BATCHES, _FIRST_FUNCTION_BATCHES = 4, 2
# How many batches a worker has been handed and has not returned, by default.
_IN_FLIGHT = 2
_GOLDEN = 0.6180339887498949


class Timed(Enum):
    ROWS = "rows"
    FUNCTIONS = "functions"


class Schedule:
    """Results come some batches after their orders, so the first are given without knowing any cost."""

    def __init__(self, options: Options, workers: int) -> None:
        self._budget = options.max_overhead
        self._period = options.every_n_steps
        self._workers = workers
        self._orders = self._function_orders = 0
        # Counts of the batches handed out: now, when rows are next due, functions were timed, the pass began.
        self._batches = self._rows_at = self._functions_at = self._pass_at = 0
        self._forced = _FIRST_BATCHES
        self._is_short = self._wants_first = self._may_force_functions = True
        self._batch_ns = self._rows_ns = self._functions_ns = 0.0

    @property
    def has_handed_out(self) -> bool:
        return self._batches > 0

    def skips(self) -> bool:
        """A batch is about to be handed out. Unless it is skipped, `choose` is to be asked."""
        self._batches += 1
        return self._batches < self._rows_at

    def choose(self, number: int, *, lacks_functions: bool) -> Timed | None:
        if number < self._workers:
            # Workers' first batches are unlike the rest, but a short pass has no others.
            if number or not self._wants_first:
                return None
            self._wants_first, timed = False, Timed.ROWS
        elif self._functions_are_due(lacks_functions):
            self._functions_at, self._may_force_functions, timed = self._batches, False, Timed.FUNCTIONS
        else:
            self._forced -= 1
            self._rows_at, timed = self._batches + round(self._gap()), Timed.ROWS
        self._orders += 1
        self._function_orders += timed is Timed.FUNCTIONS
        return timed

    def _functions_are_due(self, lacks_functions: bool) -> bool:
        if lacks_functions and self._may_force_functions:
            return self._orders > 0  # Rows come first, if only those of a worker's first batch.
        if self._function_orders < _FIRST_FUNCTION_BATCHES:
            return self._forced <= 0
        earned = (self._batches - self._functions_at) * self._batch_ns * self._budget * _FUNCTIONS_SHARE
        return 0 < self._functions_ns <= earned

    def _gap(self) -> float:
        if self._period is not None or self._forced > 0:
            return self._period or 1
        if not self._batch_ns:
            # No result has come yet, and perhaps none ever will.
            return max(self._batches, _IN_FLIGHT * self._workers)
        # The main process takes a batch no more often than the workers together can make one.
        cost_ns = max(self._rows_ns / _ROWS_SHARE, self._workers * _MAIN_NS / _MAIN_SHARE)
        gap = cost_ns / (self._budget * self._batch_ns)
        return gap * self._spread()

    def _spread(self) -> float:
        """From 0.5 to 1.5. Uneven gaps fall on every worker, and follow no pattern in the data."""
        return 0.5 + self._orders * _GOLDEN % 1

    def rows_done(self, batch_ns: int, cost_ns: float) -> None:
        self._batch_ns += (batch_ns - self._batch_ns) * (0.3 if self._batch_ns else 1)
        self._rows_ns += (cost_ns - self._rows_ns) * (0.3 if self._rows_ns else 1)

    def functions_done(self, cost_ns: float) -> None:
        self._functions_ns = cost_ns

    def new_pass(self) -> None:
        """Workers may be handed all of a short epoch's batches before the last epoch is closed."""
        length, self._pass_at = self._batches - self._pass_at, self._batches
        self._wants_first = self._is_short
        if self._is_short or self._period is not None:
            self._rows_at = 0
        elif length:
            # Well inside the pass, since its first batches are made with cold caches, and all at once.
            self._rows_at = min(self._rows_at, self._batches + round(length * self._spread() / 3))

    def new_epoch(self, *, was_short: bool) -> None:
        """`was_short`: no worker got past its first batch."""
        self._is_short, self._may_force_functions = was_short, True
        self.new_pass()
