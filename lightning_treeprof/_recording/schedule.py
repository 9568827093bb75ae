"""Opens and closes a run's step windows."""

from collections import Counter
from collections.abc import Callable, Sequence

from .._faults import Faults
from .._windows import Capture, Ops, Window, repetition
from .nsight import tools
from .ops.recorder import OpsRecorder


class Schedule:
    def __init__(self, windows: Sequence[Window], rank: int, ops: OpsRecorder, faults: Faults) -> None:
        self.windows = windows
        # Finished batches by phase, and under "optimizer" the training batches that stepped one.
        self.counts: Counter[str] = Counter()
        self._mine = [w for w in windows if w.ranks == "all" or rank in w.ranks]
        self._ops = ops
        self._faults = faults
        self._open: tuple[Window, int] | None = None
        self._reached: set[Window] = set()
        self._refused: tuple[Window, int] | None = None

    def _index(self, window: Window) -> int:
        return self.counts["optimizer" if window.unit == "optimizer" else window.phase]

    @property
    def is_over(self) -> bool:
        return self._open is None and not any(w.every or self._index(w) < w.stop for w in self.windows)

    def before_step(self, phase: str, *, on_cuda: Callable[[], bool]) -> Window | None:
        """Open the window that the coming step starts, if any. Returns the window that it is in."""
        for window in self._mine:
            turn = repetition(window, self._index(window)) if window.phase == phase else None
            if turn is None or (window, turn) in (self._open, self._refused):
                continue
            if self._open is not None:
                self._refuse(window, turn, f"it overlaps {self._open[0]!r}. Move one of them.")
            else:
                self._start(window, turn, on_cuda())
        return self._open[0] if self._open else None

    def _start(self, window: Window, turn: int, on_cuda: bool) -> None:
        self._refused = window, turn
        with self._faults.guard(f"opening {window!r}"):
            if isinstance(window, Ops):
                if reason := self._ops.start(window, on_cuda=on_cuda):
                    return self._refuse(window, turn, reason)
            else:
                if reason := tools.why_unserved():
                    self._faults.warn_once(f"{window!r}: {reason}", key="capture")
                tools.start_capture()
            self._open, self._refused = (window, turn), None
        return None

    def _refuse(self, window: Window, turn: int, reason: str) -> None:
        self._refused = window, turn
        self._reached.add(window)
        self._faults.warn_once(f"{window!r} is skipped: {reason}")

    def after_steps(self, phase: str, steps: int, optimizer_steps: int) -> None:
        self.counts[phase] += steps
        if phase == "train":
            self.counts["optimizer"] += optimizer_steps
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
            for w in self.windows
        )

    def close(self, *, only_ops: bool = False) -> None:
        """Close the open window. If its steps are not over, the next one opens it again."""
        if self._open is None or (only_ops and not isinstance(self._open[0], Ops)):
            return
        window, self._open = self._open[0], None
        with self._faults.guard(f"closing {window!r}"):
            self._ops.stop() if isinstance(window, Ops) else tools.stop_capture()

    def warn_unreached(self, phases: Sequence[str]) -> None:
        """Only for the phases that this kind of run has: `test()` does not complain of a train window."""
        for window in self._mine:
            if window not in self._reached and window.phase in phases:
                unit = "optimizer steps" if window.unit == "optimizer" else f"{window.phase} batches"
                self._faults.warn_once(
                    f"{window!r} was never reached: the run had {self._index(window)} {unit}. "
                    "Start the window earlier, or run for longer."
                )
