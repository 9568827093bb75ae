"""`capture_range`: a capture window for a loop that has no profiler."""

import atexit
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from .. import _checks as check
from .._collectors import nsight, ranges
from .._events.active import switched_off
from .._faults import Faults
from .._windows import Capture
from .settings import global_settings


class _Switch:
    """The CUDA profiler's state between iterations."""

    def __init__(self) -> None:
        self.faults = Faults()
        self.open: Capture | None = None
        # The last iteration seen of each window that has not opened yet.
        self.awaited: dict[Capture, int] = {}
        self.reached: set[Capture] = set()

    def start(self, window: Capture) -> None:
        self.stop()
        self.reached.add(window)
        self.awaited.pop(window, None)
        if reason := nsight.why_unserved():
            self.faults.warn_once(f"capture_range: {reason}")
        with self.faults.guard("starting the capture"):
            nsight.start_capture()
            self.open = window

    def stop(self) -> None:
        if self.open is not None:
            self.open = None
            with self.faults.guard("stopping the capture"):
                nsight.stop_capture()

    def finish(self) -> None:
        self.stop()
        for window, last in self.awaited.items():
            self.faults.warn_once(
                f"capture_range(i, {window.start}, {window.stop}) was never reached: the last i was {last}. "
                "Start the window earlier, or run for longer."
            )


_switch = _Switch()
atexit.register(_switch.finish)


def capture_range(i: int, start: int, stop: int, *, exit_after: bool = False) -> AbstractContextManager[None]:
    """Put around iteration `i` of a loop, to capture iterations `start` to `stop - 1` with Nsight.

    Those iterations are NVTX ranges, as are the annotations in them. `exit_after` raises
    `SystemExit(0)` after the last.
    """
    return _iteration(check.integer("i", i, 0), Capture(start, stop, exit_after=exit_after))


@contextmanager
def _iteration(i: int, window: Capture) -> Iterator[None]:
    if switched_off() or not window.start <= i < window.stop:
        if _switch.open == window:
            _switch.stop()
        if not switched_off() and window not in _switch.reached:
            _switch.awaited[window] = i
        yield
        return
    if _switch.open != window:
        _switch.start(window)
    last = True
    ranges.push(f"step {i}")
    try:
        with global_settings(nvtx=True):
            yield
        last = i + 1 == window.stop
    finally:
        ranges.pop()
        if last:
            _switch.stop()
    if last and window.exit_after:
        raise SystemExit(0)
