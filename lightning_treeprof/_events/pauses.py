"""Garbage collections and compilations. They can interrupt any line, so they are noted beside the log."""

import gc
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import repeat
from threading import get_ident

from .. import _torch_private as torch_private
from .._patches import Listed, Patch
from .labels import COMPILE, GC, RECOMPILE, Label
from .reducer import Pause

# Between two reductions. The time of older pauses stays with the rows that they interrupted.
_MAX_STAMPS = 40_000


class Pauses:
    def __init__(self, clock: Callable[[], int]) -> None:
        # Whose pauses count: the log's own thread, and its autograd threads once they are known.
        self.threads = {get_ident()}
        self.compilations = 0
        self._clock = clock
        self._stamps: deque[tuple[int, int, Label, bool]] = deque(maxlen=_MAX_STAMPS)
        self._compiling: dict[int, tuple[int, int, Label, bool]] = {}
        self._start_callbacks, ends = torch_private.compile_callbacks()
        self._compile_patches = [
            Listed(self._start_callbacks, self._compile_starts),
            Listed(ends, self._compile_ends),
        ]

    def patches(self) -> list[Patch]:
        return [Listed(gc.callbacks, self._collection_callback()), *self._compile_patches]

    def keep_listening(self) -> None:
        """`torch.compiler.reset()` drops the callbacks."""
        if self._compile_starts not in self._start_callbacks:
            for patch in self._compile_patches:
                patch.apply()

    def _collection_callback(self) -> Callable[..., object]:
        """Made of built-ins alone, so that it runs no Python.

        Python runs signal handlers in any Python code, and discards what a collector's callback raises.
        A Ctrl-C would be lost there. The call `(phase, info)` becomes `getattr(stamper, phase, info)`.
        """

        def stamp(starts: bool) -> property:
            stamps = zip(iter(self._clock, None), iter(get_ident, None), repeat(GC), repeat(starts))
            return property(partial(next, map(self._stamps.append, stamps)))

        return partial(getattr, type("Stamper", (), {"start": stamp(True), "stop": stamp(False)})())

    @torch_private.never_compiled
    def _compile_starts(self, arguments: object = None) -> None:
        label = RECOMPILE if torch_private.is_recompilation(arguments) else COMPILE
        self._compiling[get_ident()] = self._clock(), get_ident(), label, True

    @torch_private.never_compiled
    def _compile_ends(self, _: object = None) -> None:
        if start := self._compiling.pop(get_ident(), None):
            self._stamps.extend([start, (self._clock(), get_ident(), start[2], False)])
            self.compilations += 1

    def is_compiling(self) -> bool:
        return get_ident() in self._compiling

    def finished(self) -> list[Pause]:
        pauses, starts = [], {}
        for now, thread, label, is_start in list(self._stamps):
            if is_start:
                starts[label] = now
            elif label in starts and thread in self.threads:
                pauses.append(Pause(starts.pop(label), now, label))
        return sorted(pauses, key=lambda pause: pause.start)

    def forget_before(self, now: int) -> None:
        while self._stamps and self._stamps[0][0] < now:
            self._stamps.popleft()
