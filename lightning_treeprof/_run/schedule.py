"""Opens and closes a run's step windows."""

from collections import Counter
from collections.abc import Sequence

from .._collectors.base import Collector, WindowCollector
from .._faults import Faults
from .._windows import Capture, Window, repetition


class Schedule:
    def __init__(
        self, windows: Sequence[Window], rank: int, collectors: Sequence[Collector], faults: Faults
    ) -> None:
        self._windows = windows
        # Finished batches by phase, and under "optimizer" the training batches that stepped one.
        self._counts: Counter[str] = Counter()
        servers = [collector for collector in collectors if isinstance(collector, WindowCollector)]
        # This rank's windows, each with the collector that serves it.
        self._mine = {
            window: next(server for server in servers if isinstance(window, server.window_type))
            for window in windows
            if window.ranks == "all" or rank in window.ranks
        }
        self._faults = faults
        self._open: tuple[Window, int] | None = None
        self._reached: set[Window] = set()
        self._refused: tuple[Window, int] | None = None

    def _index(self, window: Window) -> int:
        return self._counts["optimizer" if window.unit == "optimizer" else window.phase]

    def before_step(self, phase: str) -> Window | None:
        """Open the window that the coming step starts, if any. Returns the window that it is in."""
        for window in self._mine:
            turn = repetition(window, self._index(window)) if window.phase == phase else None
            if turn is not None and (window, turn) not in (self._open, self._refused):
                self._start(window, turn)
        return self._open[0] if self._open else None

    def _start(self, window: Window, turn: int) -> None:
        self._refused = window, turn
        with self._faults.guard(f"opening {window!r}"):
            overlap = self._open and f"it overlaps {self._open[0]!r}. Move one of them."
            if reason := overlap or self._mine[window].open_window(window):
                self._reached.add(window)
                self._faults.warn_once(f"{window!r} is skipped: {reason}")
            else:
                self._open, self._refused = (window, turn), None

    def after_step(self, phase: str, stepped: bool) -> None:
        self._counts[phase] += 1
        self._counts["optimizer"] += stepped and phase == "train"
        if self._open is not None:
            window, turn = self._open
            self._reached.add(window)
            if repetition(window, self._index(window)) != turn:
                self.close()

    def stops_after(self, phase: str, stepped: bool) -> bool:
        """Whether the running step is the last before an `exit_after`. All ranks get the same answer."""
        return any(
            isinstance(w, Capture)
            and w.exit_after
            and w.phase == phase
            and self._index(w) + 1 == w.stop
            and (stepped or w.unit == "batch")
            for w in self._windows
        )

    def close(self, *, for_epoch: bool = False) -> None:
        """Close the open window. If its steps are not over, the next one opens it again."""
        if self._open is None or (for_epoch and self._mine[self._open[0]].spans_epochs):
            return
        window, self._open = self._open[0], None
        with self._faults.guard(f"closing {window!r}"):
            self._mine[window].close_window()

    def warn_unreached(self, phases: Sequence[str]) -> None:
        """Only for the phases that this kind of run has: `test()` does not complain of a train window."""
        for window in self._mine:
            if window not in self._reached and window.phase in phases:
                unit = "optimizer steps" if window.unit == "optimizer" else f"{window.phase} batches"
                self._faults.warn_once(
                    f"{window!r} was never reached: the run had {self._index(window)} {unit}. "
                    "Start the window earlier, or run for longer."
                )
