"""`profiler.start(name)` and `profiler.stop(name)` in the user's code, which need not be in one hook."""

from threading import get_ident
from typing import NamedTuple

from ..._annotate.regions import region
from ..._events.active import RunLog, active
from ..._events.call_tree import MAX_NAMED_ROWS, Frame


class _Started(NamedTuple):
    ns: int
    frame: Frame | None  # None in another thread


class Spans:
    """One that ends in the call where it began is a region. Any other goes outside the sums."""

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._open: dict[tuple[str, int], list[_Started]] = {}

    def start(self, name: str) -> None:
        log, thread = self._log, get_ident()
        region(name).__enter__()
        started = self._open.setdefault((name, thread), [])
        started.append(_Started(log.clock(), log.top if thread == log.thread else None))
        # Those that are never stopped must not pile up.
        del started[:-MAX_NAMED_ROWS]
        if len(self._open) > MAX_NAMED_ROWS:
            del self._open[next(iter(self._open))]

    def stop(self, name: str) -> None:
        log, key, annotation = self._log, (name, get_ident()), region(name)
        if key not in self._open:
            log.faults.warn_once(f"profiler.stop({name!r}) has no start, and is ignored.", key="stray stop")
            return
        start_ns, frame = self._open[key].pop()
        if not self._open[key]:
            del self._open[key]
        if frame is None or log.top.is_within(frame):
            annotation.__exit__(None, None, None)
        elif frame.counted and active.enabled:
            with log.faults.guard("timing a span"):
                # Its region ended with the hook, and holds only a part of it.
                frame.node.hidden = frame.node.unsampled.hidden = frame.node.label.kind == "region"
                log.other_threads.add_span(annotation.label, start_ns, log.clock())
