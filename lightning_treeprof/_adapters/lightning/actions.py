"""The context managers that `Profiler.profile` hands to Lightning, one kept for each action name."""

from ..._record.nodes import Label
from ..._record.recorder import Recorder
from ..._record.torch_private import never_compiled
from .loops import Loops
from .names import Meaning, Role


class Action:
    """An action with nothing to mark."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> str:
        return self.name

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass


class Marked(Action):
    __slots__ = ("_label", "_recorder", "_timeline")

    def __init__(self, name: str, label: Label, recorder: Recorder) -> None:
        self.name = name
        self._label = label
        self._recorder = recorder
        self._timeline = recorder.timeline

    @never_compiled
    def __enter__(self) -> str:
        try:
            self._timeline.open(self._label)
        except Exception as error:
            self._recorder.fail(error)
        return self.name

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._timeline.close(self._label)
        except Exception as fault:
            self._recorder.fail(fault)


class Landmark(Action):
    """An action that shows where in its loops the Trainer is."""

    __slots__ = ("_meaning", "_recorder", "_loops", "_has_exit", "_is_outside")

    def __init__(self, name: str, meaning: Meaning, recorder: Recorder, loops: Loops) -> None:
        self.name = name
        self._meaning = meaning
        self._recorder = recorder
        self._loops = loops
        self._has_exit = meaning.role in (Role.FETCH, Role.BATCH_END, Role.TRAIN_LOOP, Role.RUN_END)
        self._is_outside = meaning.role.value >= Role.OUTSIDE.value

    @never_compiled
    def __enter__(self) -> str:
        try:
            if (label := self._loops.enter(self._meaning)) is not None:
                self._recorder.timeline.open(label)
        except Exception as error:
            self._recorder.fail(error)
        return self.name

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            meaning = self._meaning
            if meaning.label is not None:
                self._recorder.timeline.close(meaning.label)
            if self._has_exit:
                self._loops.exit(meaning, failed=kind is not None)
            if self._is_outside:
                self._loops.after_outside()
        except Exception as fault:
            self._recorder.fail(fault)
