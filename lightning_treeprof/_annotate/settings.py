"""`global_settings`: switches for the whole process."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from .. import _checks as check
from .._events.active import active


def global_settings(*, enabled: bool | None = None, nvtx: bool | None = None) -> AbstractContextManager[None]:
    """Change settings, in every thread, for the length of a `with` block. None leaves one as it is.

    Args:
        enabled: False silences annotations and modules, and a profiler that starts records nothing.
        nvtx: True makes annotations emit NVTX ranges, whether or not a profiler runs.
    """
    return _applied(
        None if enabled is None else check.flag("enabled", enabled),
        None if nvtx is None else check.flag("nvtx", nvtx),
    )


@contextmanager
def _applied(enabled: bool | None, nvtx: bool | None) -> Iterator[None]:
    before = active.enabled, active.nvtx
    if enabled is not None:
        active.enabled = enabled
    if nvtx is not None:
        active.nvtx = nvtx and os.environ.get("TREEPROF") != "0"
    active.refresh()
    try:
        yield
    finally:
        active.enabled, active.nvtx = before
        active.refresh()
