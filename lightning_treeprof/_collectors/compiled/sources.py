"""Finds the user's line that calls a library's module inside a graph, from Dynamo's stack traces."""

import re
from collections.abc import Mapping
from types import FrameType

from ..._events.labels import Label
from ..catalog import users_line
from ..functions.stacks import is_users
from .operations import Call

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)


def note_callers(labels: Mapping[Call, Label | None], frame: FrameType) -> None:
    """`frame` runs the graph. It stands in where the trace holds none of the user's code."""
    outside = users_line(frame)
    for call, label in labels.items():
        if label is not None and label.awaits_caller:
            frames = [(file, int(line)) for file, line in _FRAME.findall(call.stack_trace) if is_users(file)]
            # The trace is of the call's first operation, which may be deep in the user's own modules.
            for inner in reversed(call.first.stack()[len(call.stack()) :] if call.first else []):
                frames = _before(frames, labels[inner])
            label.note_caller(f"{frames[-1][0]}:{frames[-1][1]}" if frames else outside)


def _before(frames: list[tuple[str, int]], module: Label | None) -> list[tuple[str, int]]:
    if module is None or module.class_source is None:
        return frames
    home, _, start = module.class_source.rpartition(":")
    inside = [
        (line, -index) for index, (file, line) in enumerate(frames) if file == home and line >= int(start)
    ]
    return frames[: -min(inside)[1]] if inside else frames
