"""Adds events up. At every instant one row owns the clock, so the rows sum to the wall time.

An event is a token and a time. The time since the last event goes to the row that owned it, and then:

- a `Frame` becomes the call stack: calls that it lacks end, and its new ones begin
- a `Step` ends, and `BETWEEN` ends a stretch that was no step
- `OVERHEAD` instead gives that time to the profiler, and `TICK` only sets where that starts
- a `Suspension` sets a coroutine's calls aside, or brings them back
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._record.model import Compilation
from .call_tree import CallTree, Frame
from .labels import PROFILER, Label
from .stats import NEVER, Timing, Timings, merge, timing_of
from .step import Step
from .totals import Totals

TICK, OVERHEAD, BETWEEN = "tick", "overhead", "between"


class Suspension(NamedTuple):
    coroutine: object
    frame: Frame  # the stack afterwards
    resumes: bool


class Recompile(NamedTuple):
    """Dynamo's reason, and the function that it compiles again. A backward graph has neither."""

    reason: str | None = None
    source: str | None = None


class Pause(NamedTuple):
    """A garbage collection or compilation. It belongs to no call that is open at the time."""

    start: int
    end: int
    label: Label
    recompile: Recompile | None = None


class Reducer:
    """The sums up to some event. Those that the log has published never change: `copy` first."""

    def __init__(self, tree: CallTree, start_ns: int) -> None:
        self.totals = Totals(0)
        self.now = start_ns
        # Of the unfinished step, and of the last that ended.
        self.timings: Timings = {tree.root: Timing()}
        self.last_step: Timings = {}
        self._tree = tree
        self._frame = tree.base
        self._owner = tree.root
        # When each open call began, on a clock that stands still for the profiler and for pauses.
        self._starts: list[int] = []
        self._excluded_ns = 0
        self._suspended: dict[object, list[int]] = {}
        # The unfinished step's compilations, with their lengths.
        self._compiled: tuple[tuple[int, Recompile | None], ...] = ()

    def copy(self) -> "Reducer":
        twin = copy.copy(self)
        twin.totals, twin.timings = self.totals.copy(), merge(self.timings, {})
        twin._starts, twin._suspended = list(self._starts), dict(self._suspended)
        return twin

    def add(self, events: Sequence[Any], pauses: Sequence[Pause] = ()) -> None:
        """`events` alternates tokens and times. `pauses` are in order of their start."""
        frame, node, starts, timings = self._frame, self._owner, self._starts, self.timings
        root, last, excluded = self._tree.root, self.now, self._excluded_ns
        own = self._tree.child(root, PROFILER)
        owner = timing_of(timings, node)
        ahead = [pause for pause in reversed(pauses) if pause.end > last]
        pause_ends = ahead[-1].end if ahead else NEVER
        pairs = iter(events)
        for token, now in zip(pairs, pairs, strict=True):
            if now >= pause_ends:
                paused = self._add_pauses(ahead, timings, last, now)
                last, excluded = last + paused, excluded + paused
                pause_ends = ahead[-1].end if ahead else NEVER
            # Threads of one backward pass can log a moment out of order.
            if now > last:
                if token is OVERHEAD:
                    (timings.get(own) or timing_of(timings, own)).self_ns += now - last
                    excluded += now - last
                else:
                    owner.self_ns += now - last
                last = now

            if type(token) is Frame:
                if token.parent is frame and token is not frame:
                    shared = frame
                else:
                    shared = token if token is frame.parent else token.shared_with(frame)
                while frame is not shared:
                    ns = last - excluded - starts.pop()
                    if frame.is_whole:
                        ended = timings.get(frame.node) or timing_of(timings, frame.node)
                        if ns < ended.min_ns:
                            ended.min_ns = ns
                        if ns > ended.max_ns:
                            ended.max_ns = ns
                    if frame.interrupts:
                        for depth in range(-frame.interrupts, 0):
                            starts[depth] += ns
                    frame = frame.parent
                if token is shared:
                    node = token.node
                    owner = timings.get(node) or timing_of(timings, node)
                    continue
                for frame in (token,) if token.parent is shared else token.below(shared):
                    node = frame.node
                    if node not in timings and node.parent in timings:
                        owner = timings[node] = Timing()
                    else:
                        owner = timings.get(node) or timing_of(timings, node)
                    owner.calls += frame.counted
                    starts.append(last - excluded)
            elif type(token) is Step or token is BETWEEN:
                self._end(token, timings)
                owner = Timing()
                timings = {root: owner}
                if node is not root:
                    owner = timing_of(timings, node)
            elif type(token) is Suspension:
                frame = token.frame
                if token.resumes:
                    starts += self._suspended.pop(token.coroutine, ())
                    starts += [last - excluded] * (frame.depth - len(starts))
                    owner = timing_of(timings, node := frame.node)
                else:  # The coroutine owns its wait, until something else happens.
                    self._suspended[token.coroutine] = starts[frame.depth :]
                del starts[frame.depth :]
        self._frame, self._owner, self.timings = frame, node, timings
        self.now, self._excluded_ns = last, excluded

    def _add_pauses(self, ahead: list[Pause], timings: Timings, since: int, now: int) -> int:
        """Give the pauses that are over their rows, and return their length. They can nest."""
        total = 0
        while ahead and ahead[-1].end <= now:
            start, end, label, recompile = ahead.pop()
            if (ns := end - max(start, since)) > 0:
                since, total = end, total + ns
                timing = timing_of(timings, self._tree.child(self._tree.root, label))
                timing.self_ns += ns
                timing.calls += 1
                timing.min_ns, timing.max_ns = min(timing.min_ns, ns), max(timing.max_ns, ns)
                if label.kind == "compile":
                    self._compiled += ((ns, recompile),)
        return total

    def _end(self, step: Any, timings: Timings) -> None:
        self.last_step = timings
        if step is BETWEEN or not step.counted:
            self.totals.add_between(timings)
        else:
            self.totals.add_step(step, timings)
            if self._compiled:
                self._add_compilations(step)
        self._compiled = ()

    def _add_compilations(self, step: Step) -> None:
        """One step can both compile a function for the first time, and compile one again."""
        if first := [ns for ns, recompile in self._compiled if recompile is None]:
            self.totals.add_compilation(Compilation(step.phase, step.index, sum(first), again=False))
        if again := [(ns, recompile) for ns, recompile in self._compiled if recompile is not None]:
            reason, source = next((known for _, known in again if known.reason), Recompile())
            ns = sum(ns for ns, _ in again)
            self.totals.add_compilation(Compilation(step.phase, step.index, ns, True, reason, source))
