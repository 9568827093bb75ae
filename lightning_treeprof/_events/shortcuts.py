"""Shortcuts make an ordinary step cheaper by switching code in and out, which Dynamo would recompile for.

So they end for good just before Dynamo first traces anything during a run.
"""

from collections.abc import Callable

allowed = True
on_end: list[Callable[[], None]] = []


def end() -> None:
    global allowed
    allowed = False
    while on_end:
        on_end.pop()()
