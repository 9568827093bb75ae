"""The context managers that `Profiler.profile` hands to Lightning, one kept for each action name.

A real step evicts the profiler from the CPU's caches, and then each distinct function that it calls
costs microseconds. So all roles share one `__enter__` and one `__exit__`, which write the tape themselves.
"""

from contextlib import AbstractContextManager
from typing import Any

from ..._recording.timeline import LONGEST_TAPE
from ..._recording.torch_private import never_compiled
from .loops import Loops
from .names import Meaning, Role

_PLAIN, _FETCH, _BATCH_START, _BATCH_END = Role.PLAIN, Role.FETCH, Role.BATCH_START, Role.BATCH_END
_BACKWARD, _OPTIMIZER = Role.BACKWARD, Role.OPTIMIZER


class Unmarked(str):
    """An action with nothing to do. Built-in methods run no Python: one gives the name, the other ""."""

    __slots__ = ()
    __enter__: Any = str.__str__
    __exit__: Any = "".format


class Action:
    """Opens and closes its row, if it has one, and tells the loops where the Trainer is."""

    __slots__ = ("name", "_label", "_role", "_loops", "_timeline", "_depth")

    def __init__(self, name: str, meaning: Meaning, loops: Loops) -> None:
        self.name = name
        self._label = meaning.label
        self._role = meaning.role
        self._loops = loops
        self._timeline = loops.recorder.timeline
        # Manual optimization does not stop its optimizer action on an exception.
        self._depth = int(meaning.label is not None and meaning.role is not _OPTIMIZER)

    @never_compiled
    def __enter__(self) -> str:
        loops, role, label = self._loops, self._role, self._label
        try:
            if role is _OPTIMIZER:
                loops.recorder.stepped = True
            elif role is _BACKWARD:
                loops.recorder.backward_rows += 1
            elif role is _PLAIN or role is _BATCH_END or loops.depth:
                pass
            elif role is _FETCH and not loops.has_fetched:
                label = loops.first_fetch()
            # With `dataloader_iter` the step hook does the fetching, so a step can start at its hooks.
            elif role is _FETCH or (role is _BATCH_START and not loops.in_batch):
                loops.next_step()
            elif role is not _BATCH_START:
                loops.before_outside(role)
            loops.depth += self._depth
            if label is not None:
                timeline = self._timeline
                if (tape := timeline.tape) is None or len(tape) > LONGEST_TAPE:
                    timeline.open(label)
                else:
                    tape += (label, timeline.clock())
        except Exception as error:
            loops.recorder.fail(error)
        return self.name

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        loops, role = self._loops, self._role
        try:
            if (label := self._label) is not None:
                timeline = self._timeline
                if (tape := timeline.tape) is None:
                    timeline.close(label)
                else:
                    tape += (label.key, timeline.clock())
            loops.depth -= self._depth
            if role is _BACKWARD:
                loops.recorder.backward_rows -= 1
            elif role is _PLAIN or role is _OPTIMIZER or role is _BATCH_START or loops.depth:
                pass
            elif role is _FETCH:
                if not loops.in_batch:
                    loops.loader_started()
            elif role is not _BATCH_END:
                loops.after_outside(role, failed=kind is not None)
            elif kind is None:
                loops.end_batch()
        except Exception as fault:
            loops.recorder.fail(fault)


def make_action(name: str, meaning: Meaning, loops: Loops) -> AbstractContextManager[Any]:
    if meaning.label is None and meaning.role is _PLAIN:
        return Unmarked(name)
    return Action(name, meaning, loops)
