"""What the main process and a worker tell each other.

torch sends each batch's number to a worker, and gets it back with the batch. For a batch to be timed, that
number is an `Order` on the way out and a `Reply` on the way back, and a plain integer once it is home. So
there is no channel of ours to block or leak, and workers start as they always do.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._events.call_tree import Node
from ..._record.model import Row
from ..._torch_private import never_compiled
from ..functions.naming import Path

_ROOT = __name__.partition(".")[0]
# Unpickling must not raise, or the worker dies. A spawned one imports this package only now, when it may have
# been removed or upgraded. So the order is this code, and not a function that the worker would have to find.
_ACCEPT = f"""
try:
    from {_ROOT} import __version__
    if __version__ == {sys.modules[_ROOT].__version__!r}:
        from {__package__}.batch import accept
        number = accept(number, address, with_functions)
except Exception:
    pass
"""
_PATHS_KEPT = 64


class FunctionTimes(NamedTuple):
    """Of one row's self time, under the function timer."""

    ns: dict[Path, float]
    slowed_ns: dict[Path, float]

    def trimmed(self) -> "FunctionTimes":
        """The smallest functions join the row's own code."""
        kept = dict(sorted(self.ns.items(), key=lambda pair: -pair[1])[:_PATHS_KEPT])
        kept[()] = kept.get((), 0) + sum(ns for path, ns in self.ns.items() if path not in kept)
        return FunctionTimes(kept, {path: self.slowed_ns.get(path, 0) for path in kept})


# By each row's `row_path`.
Functions = dict[tuple[str, ...], FunctionTimes]


def row_path(node: Node) -> tuple[str, ...]:
    return (*row_path(node.parent), node.name) if node.parent else ()


class Result(NamedTuple):
    """Of one batch. Timing functions distorts it, so it has rows or functions, and never both."""

    rows: tuple[Row, ...] = ()
    functions: Functions | None = None
    # What the worker spent on timing it; with functions, at most.
    cost_ns: float = 0
    # The batch's CPU time and length, with that cost.
    cpu_ns: int = 0
    wall_ns: int = 0
    notes: tuple[str, ...] = ()
    fault: str | None = None


# Who takes the results for each address. Replies to a run that has ended are dropped.
receivers: dict[str, Callable[[int, bytes], None]] = {}


class Order(int):
    address: str
    with_functions: bool

    def __reduce__(self) -> tuple[Any, ...]:
        scope = {"number": int(self), **vars(self)}
        # A call's arguments are unpickled before it is made, so this reads the number that `accept` gave.
        return dict.get, (scope, "number", _Acceptance(scope))


class _Acceptance:
    def __init__(self, scope: dict[str, Any]) -> None:
        self._scope = scope

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_ACCEPT, self._scope)


class Reply(int):
    address: str
    # A pickled `Result`: what cannot be pickled must fail before it is in the queue, or its batch is lost.
    # None where no batch came of it, since the dataset raised or had run out.
    result: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, (int(self), self.address, self.result)


@never_compiled
def _deliver(number: int, address: str, result: bytes | None) -> int:
    if result is not None and (receive := receivers.get(address)) is not None:
        receive(number, result)
    return number
