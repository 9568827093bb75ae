"""A thread for rendering and writing, so that a slow store does not hold up training."""

import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from .._faults import Faults

# A store that keeps a task waiting for longer than this is slow.
_SLOW_S = 0.05


class Writer:
    """It uses only queues and plain locks, which a signal handler can use too."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._errors: deque[tuple[str, Exception]] = deque()
        self._slow_tasks: set[str] = set()
        # Started now, since a thread may not start once the interpreter is exiting.
        self._thread: threading.Thread | None = threading.Thread(
            target=self._work, name="treeprof writer", daemon=True
        )
        self._thread.start()

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()

    def submit(self, what: str, task: Callable[[], object]) -> None:
        """Tasks run in order. One that fails warns once for each `what`, and the rest go on."""

        def attempt() -> None:
            start = time.monotonic() - time.thread_time()
            try:
                task()
            except Exception as error:
                self._errors.append((what, error))
            is_slow = time.monotonic() - time.thread_time() - start > _SLOW_S
            self._slow_tasks.add(what) if is_slow else self._slow_tasks.discard(what)

        self._tasks.put(attempt)

    def checkpoint(self) -> "threading.Lock":
        """A lock that can be acquired once the tasks so far are done."""
        done = threading.Lock()
        done.acquire()
        self._tasks.put(done.release)
        return done

    @property
    def is_slow(self) -> bool:
        return bool(self._slow_tasks)

    def report_errors(self) -> None:
        while self._errors:
            self._faults.report(*self._errors.popleft())

    def stop(self) -> None:
        """After the tasks so far."""
        self._tasks.put(None)

    def join(self) -> None:
        self.stop()
        if self._thread is not None:
            self._thread.join()
            # Freeing a thread runs Python. In a later collection, that could swallow a signal's exception.
            self._thread = None
        self.report_errors()
