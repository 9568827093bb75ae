"""The context managers that `Profiler.profile` hands to Lightning, one kept for each action name.

There is a class for each role, so that an action does no more on every step than its role needs.
"""

from ..._record.nodes import Label
from ..._record.torch_private import never_compiled
from .loops import Loops
from .names import Meaning, Role


class Unmarked:
    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> str:
        return self.name

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass


class Action(Unmarked):
    """Opens and closes its row, if it has one. Subclasses tell the loops where the Trainer is."""

    __slots__ = ("_label", "_role", "_loops", "_timeline")

    def __init__(self, name: str, meaning: Meaning, loops: Loops) -> None:
        self.name = name
        self._label = meaning.label
        self._role = meaning.role
        self._loops = loops
        self._timeline = loops.recorder.timeline

    def _before(self) -> Label | None:
        return self._label

    def _after(self, failed: bool) -> None:
        pass

    @never_compiled
    def __enter__(self) -> str:
        try:
            if (label := self._before()) is not None:
                self._timeline.open(label)
            if self._label is not None:
                self._loops.depth += 1
        except Exception as error:
            self._loops.recorder.fail(error)
        return self.name

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if self._label is not None:
                self._loops.depth -= 1
                self._timeline.close(self._label)
            self._after(kind is not None)
        except Exception as fault:
            self._loops.recorder.fail(fault)


class _Plain(Action):
    """Most actions with a row are of this class, so it spares the calls that would do nothing."""

    __slots__ = ()
    _label: Label

    @never_compiled
    def __enter__(self) -> str:
        try:
            self._loops.depth += 1
            self._timeline.open(self._label)
        except Exception as error:
            self._loops.recorder.fail(error)
        return self.name

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._loops.depth -= 1
            self._timeline.close(self._label)
        except Exception as fault:
            self._loops.recorder.fail(fault)


class _Fetch(Action):
    __slots__ = ()

    def _before(self) -> Label | None:
        return self._label if self._loops.depth else self._loops.fetch()

    def _after(self, failed: bool) -> None:
        if self._loops.starting_loader:
            self._loops.loader_started()


class _BatchStart(Action):
    __slots__ = ()

    def _before(self) -> Label | None:
        # With `dataloader_iter`, the step hook does the fetching, and so the step starts here.
        if not (self._loops.in_batch or self._loops.depth):
            self._loops.next_step()
        return self._label


class _BatchEnd(Action):
    __slots__ = ()

    def _after(self, failed: bool) -> None:
        if not (failed or self._loops.depth):
            self._loops.end_batch()


class _Backward(Action):
    __slots__ = ()

    def _before(self) -> Label | None:
        self._loops.recorder.has_backward_row = True
        return self._label

    def _after(self, failed: bool) -> None:
        self._loops.recorder.has_backward_row = False


class _Optimizer(Action):
    """Manual optimization does not stop this action on an exception, so it must not count as depth."""

    __slots__ = ()

    def _before(self) -> Label | None:
        self._loops.recorder.stepped = True
        self._loops.depth -= 1
        return self._label

    def _after(self, failed: bool) -> None:
        self._loops.depth += 1


class _Outside(Action):
    __slots__ = ()

    def _before(self) -> Label | None:
        if not self._loops.depth:
            self._loops.before_outside(self._role)
        return self._label

    def _after(self, failed: bool) -> None:
        if not self._loops.depth:
            self._loops.after_outside(self._role, failed=failed)


_CLASSES = {
    Role.PLAIN: _Plain,
    Role.FETCH: _Fetch,
    Role.BATCH_START: _BatchStart,
    Role.BATCH_END: _BatchEnd,
    Role.BACKWARD: _Backward,
    Role.OPTIMIZER: _Optimizer,
}


def make_action(name: str, meaning: Meaning, loops: Loops) -> Unmarked:
    if meaning.label is None and meaning.role is Role.PLAIN:
        return Unmarked(name)
    return _CLASSES.get(meaning.role, _Outside)(name, meaning, loops)
