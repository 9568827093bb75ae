"""Of several evaluation loaders, Lightning starts each but the first inside a fetch."""

import functools
import sys
from typing import TYPE_CHECKING, Any

from ..._events.active import RunLog, active
from ..._patches import Entry, Function, Patch, Wrapped
from .names import DATA_WAIT

if TYPE_CHECKING:
    from .loops import Loops

_running: dict[RunLog | None, "Loops"] = {}


def patches(loops: "Loops") -> list[Patch]:
    names = ("lightning.pytorch", "pytorch_lightning")
    modules = (sys.modules.get(f"{name}.utilities.combined_loader") for name in names)
    return [Entry(_running, loops.run.log, loops), *map(_for_module, modules)]


@functools.cache
def _for_module(module: object) -> Patch:
    # Fallback: a later loader's start-up is data wait.
    return Wrapped(getattr(module, "_Sequential", None), "_use_next_iterator", _wrap)


def _wrap(start: Function) -> Function:
    @functools.wraps(start)
    def start_next_loader(sequence: Any) -> Any:
        loops = _running.get(active.here())
        if loops is None or (top := loops.run.log.top).label is not DATA_WAIT or top.parent.in_hook:
            return start(sequence)
        guard, has_next = loops.run.log.faults.guard, False
        with guard("timing a loader's start-up"):
            if has_next := sequence._iterator_idx + 1 < len(sequence.iterables):
                loops.interrupt_fetch()
        result = start(sequence)
        if has_next:
            with guard("timing a loader's start-up"):
                loops.resume_fetch()
        return result

    return start_next_loader
