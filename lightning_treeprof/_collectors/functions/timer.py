"""Times the Python functions of one thread, with a profile function.

A profile function slows small calls many times over, and before Python 3.12 all other code too. So it steps
out of a function that has nothing more to show, which then runs at full speed, and comes back when that
function's frame is freed.
"""

import inspect
import os
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import compress, islice
from operator import eq
from threading import get_ident
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..._faults import is_from_signal
from ..._torch_private import never_compiled
from .stacks import COLLECT, Place, Stack, is_named, outwards

# Calls shorter than this are small: timing one costs a good part of it.
_SMALL_NS = 5_000
# Every so many calls, it judges the innermost open call that has as many inside.
_SOME_CALLS = 250
# It steps out of a call that has this many small ones inside. Before that, a slow one may yet come.
_MANY_CALLS = 1_000
# After this many calls from `start`, it steps out of any call that it judges.
_MAX_CALLS = 10_000
# A function of the user's that runs this long is worth a name. One that is slowed for this long is learnt.
_LONG_NS, _LEARN_NS = 100_000, 30_000
# In those judgments no interval counts for more, so that losing the CPU once does not sway them.
_LONGEST_NS = 200_000
# How much of the time up to an event is slowed: what the event itself costs, or before Python 3.12 all of it.
_EVENT_NS = 500
_SLOWS_ALL_CODE = sys.version_info < (3, 12)
# A library's function is brief if it takes less than this, or this share of all that was timed.
_BRIEF_NS, _BRIEF_SHARE = 50_000, 0.005
# The profile function needs some frames of its own below the recursion limit.
_SPARE_FRAMES = 50
# These frames outlive their return.
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_running: set["FunctionTimer"] = set()


def other_tool() -> str | None:
    """What already follows this thread's calls, if anything."""
    if sys.getprofile() is not None:
        return "another profiler"
    if sys.gettrace() is not None:
        return "a debugger or coverage"
    if monitoring := getattr(sys, "monitoring", None):
        return next(filter(None, map(monitoring.get_tool, range(6))), None)
    return None


class Timed(NamedTuple):
    """Each stack's own nanoseconds, and the part of them in which the timer slowed it."""

    ns: Counter[Stack]
    slowed_ns: Counter[Stack]


class _Call:
    """An open call. It must not hold its frame."""

    __slots__ = ("place", "frame_id", "start_ns", "slowed_ns", "number", "total", "calls_users", "has_detail")

    def __init__(
        self, place: Place, frame: FrameType, start_ns: int, slowed_ns: int, number: int, total: int
    ) -> None:
        self.place = place
        self.frame_id = id(frame)
        # The timer's sums as it began.
        self.start_ns = start_ns
        self.slowed_ns = slowed_ns
        self.number = number
        self.total = total
        # Whether any other function of the user's has run inside it, and whether one was worth a name.
        self.calls_users = self.has_detail = False


class FunctionTimer:
    """Start and stop it in one thread, any number of times. Its own time is left out of the results.

    It learns which functions to step out of, so a function's first call is its least exact. A fault stops
    it and is kept in `error`; only a signal handler's exception reaches the code that is timed.
    """

    def __init__(
        self,
        clock: Callable[[], int] = perf_counter_ns,
        collecting_ns: Callable[[int, int], int] = lambda *_: 0,
    ) -> None:
        """The garbage collection between two times is left out too, unless the user's code asked for it."""
        self.error: Exception | None = None
        # The stack from which it was last started.
        self.around: Stack = ()
        self._clock = clock
        self._collecting_ns = collecting_ns
        self._root = Place()
        self._place = self._nowhere = Place()
        self._nowhere.is_overhead = True
        self._timed: dict[Place, None] = {}
        self._calls: list[_Call] = []
        self._in_libraries = True
        self._started_in: set[Place] = set()
        self._leaves: dict[int, CodeType] = {}
        self._thread = self._since = self._elapsed_ns = self._slowed_ns = self._max_depth = 0
        # The calls since `start`: those that count against the open calls, and all.
        self._count = self._total = 0
        # While it has stepped out: the watch on the frame, that call's depth, and the times of its return.
        self._watch: weakref.ref[Any] | None = None
        self._depth = 0
        self._returned: list[int] = []

    @never_compiled
    def start(self, *, in_libraries: bool = True) -> bool:
        """Returns False, and does nothing, if it is running or `other_tool()` is.

        Unless `in_libraries`, it soon steps out of any call that runs none of the user's code.
        """
        if self._calls or self.error or other_tool():
            return False
        _running.add(self)
        self._thread, self._max_depth = get_ident(), sys.getrecursionlimit() - _SPARE_FRAMES
        self._count, self._total, self._in_libraries = 0, 0, in_libraries
        self._find_calls(sys._getframe())
        self.around, self._started_in = self._place.stack, {call.place for call in self._calls}
        self._place, self._since = self._nowhere, self._clock()
        sys.setprofile(self._on_event)
        return True

    @never_compiled
    def stop(self) -> None:
        """A repeat does nothing."""
        now, watch, self._watch = self._clock(), self._watch, None
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        elif watch and any(frame.f_trace is watch() for frame in outwards(sys._getframe())):
            # Otherwise another tool took over, or a traceback kept the frame, since a time unknown.
            self._add(now - self._since, 0)
        self._calls, self._returned = [], []
        _running.discard(self)

    def take(self) -> Timed:
        """Since the last `take`. Naming takes time, so a library's brief calls count as their caller."""
        timed, places, self._timed = Timed(Counter(), Counter()), self._timed, {}
        brief_ns = max(_BRIEF_NS, _BRIEF_SHARE * sum(place.ns for place in places))
        levels: defaultdict[int, dict[Place, None]] = defaultdict(dict)
        for place in places:
            levels[place.depth][place] = None
        for depth in range(max(levels, default=0), -1, -1):
            for place in levels[depth]:
                ns, slowed_ns, caller = place.ns, place.slowed_ns, place.parent
                place.ns = place.slowed_ns = 0
                if place.is_overhead:
                    continue
                if (
                    ns < brief_ns
                    and caller
                    and not (place.is_users or caller.is_users or place in self._started_in)
                ):
                    caller.ns, caller.slowed_ns = caller.ns + ns, caller.slowed_ns + slowed_ns
                    levels[depth - 1][caller] = None
                else:
                    timed.ns[stack := place.stack] += ns
                    timed.slowed_ns[stack] += slowed_ns
        return timed

    def _add(self, ns: int, slowed_ns: int) -> None:
        if not (place := self._place).ns:
            self._timed[place] = None
        if ns > _LONG_NS and place.callee != COLLECT:
            ns -= self._collecting_ns(self._since, self._since + ns)
            slowed_ns = min(slowed_ns, ns)
        place.ns += ns
        place.slowed_ns += slowed_ns
        self._slowed_ns += slowed_ns
        self._elapsed_ns += ns if ns < _LONGEST_NS else _LONGEST_NS

    def _find_calls(self, innermost: FrameType | None) -> None:
        place, calls = self._root, []
        for frame in reversed(list(outwards(innermost))):
            place = place.entering(frame.f_code, frame.f_back)
            calls.append(
                call := _Call(place, frame, self._elapsed_ns, self._slowed_ns, self._count, self._total)
            )
            call.calls_users = call.has_detail = True  # It may have.
        self._place, self._calls = place, calls

    @never_compiled
    def _on_event(self, frame: FrameType, event: str, callee: Any) -> None:
        now = self._clock()
        try:
            if not self._calls or get_ident() != self._thread:
                sys.setprofile(None)  # Someone saved it and put it back.
                return
            if self._returned:
                self._step_in(frame.f_back if event == "call" else frame)
            ns = now - self._since
            self._add(ns, ns if ns < _EVENT_NS or (_SLOWS_ALL_CODE and event != "c_return") else _EVENT_NS)
            if event == "call":
                self._enter(frame)
            elif event == "c_call":
                if (place := self._calls[-1].place).is_users:
                    self._place = place.entering_builtin(callee, frame)
                self._count_call(frame)
            else:
                if event == "return":
                    self._leave(frame)
                self._place = self._calls[-1].place if self._calls else self._nowhere
        except Exception as error:
            if is_from_signal(error):
                raise
            self.error = error
            sys.setprofile(None)
        self._since = self._clock()

    def _enter(self, frame: FrameType) -> None:
        calls = self._calls
        self._place = place = calls[-1].place.entering(frame.f_code, frame.f_back)
        if place.is_users:
            for call in reversed(calls):
                if call.calls_users:
                    break
                call.calls_users = True
        calls.append(_Call(place, frame, self._elapsed_ns, self._slowed_ns, self._count, self._total))
        if id(frame.f_code) in self._leaves or len(calls) > self._max_depth:
            self._step_out(calls[-1], frame)
        else:
            self._count_call(frame)

    def _leave(self, frame: FrameType) -> None:
        call = self._calls.pop()
        if call.place.is_users:
            if self._slowed_ns - call.slowed_ns > _LEARN_NS:
                self._learn(call, frame)
            self._note_detail(call)
        elif self._calls and self._calls[-1].place.is_users:
            # A library's small calls are no reason to leave its caller, nor to learn one that is a hook.
            self._count = call.number + 1
            if len(self._calls) < 2 or not self._calls[-2].place.is_users:
                self._slowed_ns = call.slowed_ns

    def _note_detail(self, ended: _Call) -> None:
        """Recursion and comprehensions show nothing that their caller does not."""
        code = ended.place.callee
        if self._elapsed_ns - ended.start_ns > _LONG_NS and is_named(code):
            self._count = ended.number + 1
            for call in self._calls:
                call.has_detail |= call.place.callee is not code

    def _count_call(self, innermost: FrameType) -> None:
        self._count += 1
        self._total += 1
        if self._total % _SOME_CALLS:
            return
        is_overdue = self._total >= _MAX_CALLS
        for call, frame in zip(reversed(self._calls), outwards(innermost), strict=False):
            calls = self._total - call.total if is_overdue else self._count - call.number
            if calls < _SOME_CALLS or _is_resumable(frame):
                continue
            is_plain = not (call.place.is_users or call.calls_users)
            # A library's loop over the user's code, such as a loader's over samples, is followed for longest.
            limit = _MANY_CALLS if call.place.is_users or is_plain else _MAX_CALLS
            is_small = self._elapsed_ns - call.start_ns < calls * _SMALL_NS
            if (is_small and calls >= limit) or is_overdue or (is_plain and not self._in_libraries):
                self._count = call.number
                self._learn(call, frame)
                self._step_out(call, frame)
            return

    def _learn(self, call: _Call, frame: FrameType) -> None:
        if call.place.is_users and not call.has_detail and not _is_resumable(frame):
            self._leaves[id(frame.f_code)] = frame.f_code

    def _step_out(self, call: _Call, frame: FrameType) -> None:
        """Until the frame is freed, and with it a token in its slot for a trace function."""
        if _is_resumable(frame) or sys.gettrace() is not None:
            return
        self._place, self._depth = call.place, self._calls.index(call)
        frame.f_trace = token = lambda *_: None
        self._watch = weakref.ref(token, self._on_freed())
        sys.setprofile(None)

    def _on_freed(self) -> Callable[[object], object]:
        """Puts the profile function back between two readings of the clock, unless another has its place.

        It is made of built-ins, as a signal's exception would be lost in a callback that runs Python.
        """
        state = zip(iter(get_ident, None), iter(sys.getprofile, False), strict=False)
        is_free = map(partial(eq, (self._thread, None)), state)
        resume = map(sys.setprofile, compress([self._on_event], is_free))
        stamp = map(self._returned.append, islice(iter(self._clock, None), 2))
        return partial(next, zip(stamp, resume, stamp, strict=False))

    def _spread(self, ns: int) -> None:
        """A library's loop that was too long to follow is taken to go on as it began."""
        places = [self._place]
        for place in places:
            places += place.callees.values()
        if not (seen_ns := sum(place.ns for place in places)):
            self._add(ns, 0)
            return
        for place in places:
            place.ns += ns * place.ns // seen_ns

    def _step_in(self, frame: FrameType | None) -> None:
        if self._total >= _MAX_CALLS and not self._place.is_users:
            self._spread(self._returned[0] - self._since)
        else:
            self._add(self._returned[0] - self._since, 0)
        self._since, self._returned, self._watch = self._returned[-1], [], None
        call = self._calls[self._depth]
        del self._calls[self._depth :]
        if call.place.is_users:
            self._note_detail(call)
        if self._calls and self._calls[-1].frame_id == id(frame):
            self._place = self._calls[-1].place
        else:
            self._find_calls(frame)


def _is_resumable(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _RESUMABLE)


def _leave_parent() -> None:
    for timer in list(_running):
        timer.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_parent)
