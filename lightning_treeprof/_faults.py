"""What happens when the profiler itself goes wrong: one warning, and training goes on."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class TreeProfWarning(UserWarning):
    """The category of every warning that the profiler gives."""


def warn(message: str) -> None:
    """Warn without ever raising, since `-W error` must not let a profiler stop a run."""
    try:
        warnings.warn(f"treeprof: {message}", TreeProfWarning, stacklevel=2)
    except TreeProfWarning as warning:
        logging.getLogger("lightning_treeprof").warning("%s", warning)


class Faults:
    """The warnings of one run, each given once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn_once(self, message: str, key: str | None = None) -> None:
        if (key := key or message) not in self._given:
            self._given.add(key)
            warn(message)

    def report(self, what: str, error: Exception) -> None:
        """Warn that `what` failed, or raise the error under TREEPROF_STRICT=1."""
        if os.environ.get("TREEPROF_STRICT") == "1":
            raise error
        self.warn_once(f"{what} failed ({type(error).__name__}: {error}); the run goes on.", key=what)

    @contextmanager
    def guard(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(what, error)
