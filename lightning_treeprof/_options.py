"""The options that the profiler, the callback and `profile` share, checked once."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from . import _checks as check
from ._record.model import View
from ._windows import Capture, Ops, Window, refuse_overlaps

SORT_KEYS = ("total", "self", "calls", "min", "max", "mean", "first")
TEN_MINUTES = timedelta(minutes=10)

AnyPath = str | os.PathLike[str]
_W = TypeVar("_W", bound=Window)


@dataclass(frozen=True)
class Options:
    dirpath: str | None
    filename: str | None
    max_overhead: float
    every_n_steps: int | None
    warmup_steps: int
    report_every: timedelta | int | None
    nvtx: bool
    windows: tuple[Window, ...]
    view: View


def make_options(
    dirpath: AnyPath | None = None,
    filename: str | None = None,
    *,
    max_overhead: float = 0.01,
    every_n_steps: int | None = None,
    warmup_steps: int = 2,
    report_every: timedelta | int | None = TEN_MINUTES,
    nvtx: bool = False,
    capture: Capture | Sequence[Capture] | None = None,
    ops: Ops | Sequence[Ops] | None = None,
    depth: int | None = None,
    min_pct: float = 1.0,
    sort_by: str = "total",
) -> Options:
    if dirpath is not None and not isinstance(dirpath, str | os.PathLike):
        raise TypeError(check.complaint("dirpath", dirpath, "a path, a URL or None"))
    if filename is not None and re.search(r"[/\\\x00-\x1f]", check.text("filename", filename)):
        raise ValueError(check.complaint("filename", filename, "a name without slashes (see dirpath)"))
    windows = (*_windows("capture", capture, Capture), *_windows("ops", ops, Ops))
    refuse_overlaps(windows)
    return Options(
        dirpath=None if dirpath is None else check.text("dirpath", os.fspath(dirpath)),
        filename=filename,
        max_overhead=check.number("max_overhead", max_overhead, 0, 1, above_low=True),
        every_n_steps=None if every_n_steps is None else check.integer("every_n_steps", every_n_steps, 1),
        warmup_steps=check.integer("warmup_steps", warmup_steps, 0),
        report_every=_period(report_every),
        nvtx=check.flag("nvtx", nvtx),
        windows=windows,
        view=make_view(depth, min_pct, sort_by),
    )


def make_view(depth: int | None, min_pct: float, sort_by: str) -> View:
    return View(
        depth=None if depth is None else check.integer("depth", depth, 0),
        min_pct=check.number("min_pct", min_pct, 0, 100),
        sort_by=check.choice("sort_by", sort_by, SORT_KEYS),
    )


def _period(value: Any) -> timedelta | int | None:
    if value is None:
        return None
    wrong = check.complaint("report_every", value, "a positive timedelta, a number of batches, or None")
    if isinstance(value, bool) or not isinstance(value, timedelta | int):
        raise TypeError(wrong)
    if (value.total_seconds() if isinstance(value, timedelta) else value) <= 0:
        raise ValueError(wrong)
    return value


def _windows(name: str, value: Any, kind: type[_W]) -> list[_W]:
    if value is None:
        return []
    windows = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(window, kind) for window in windows):
        allowed = f"a {kind.__name__}(start, stop), a list of them, or None"
        raise TypeError(check.complaint(name, value, allowed))
    return windows
