"""A streak of ordinary steps about which nothing has to be decided. They are only written on a tape,
and added up together when the streak ends, which makes each several times cheaper.
"""

from collections import defaultdict
from typing import Any

from ..sampling import SLOWER_STEPS, Sampler
from ..timeline import Timeline
from .books import Books, Step
from .patterns import Pattern, Patterns, TapedStep


class Streak:
    LONGEST = 250

    def __init__(self, timeline: Timeline, books: Books, sampler: Sampler) -> None:
        # How many more steps may begin without the session hearing of it, and until when.
        self._left = 0
        self._deadline = 0.0
        # It also ends after a run of slow steps: what counts as slow, and the run so far.
        self._slow_ns = 0.0
        self._slower_steps = self._step_began = 0
        # For each finished step: the tape's length and the time at its end, and what the ledger needs.
        self._ends: list[tuple[int, int, bool, int | None]] = []
        self._timeline = timeline
        self._books = books
        self._sampler = sampler
        self._patterns = Patterns(timeline.shape)

    def begin(self, now: int, limit: int, deadline: float) -> None:
        """With the step that starts now, unless the sampler wants the next."""
        self._left, span_ns, self._slow_ns, self._slower_steps = self._sampler.quiet_ahead(limit)
        self._step_began, self._deadline = now, min(deadline, now + span_ns)
        if self._left > 0:
            self._timeline.tape = []

    def extend(self, stepped: bool, samples: int | None) -> bool:
        """Note that a step ends and the next begins, if the streak can take another."""
        timeline = self._timeline
        if self._left <= 0 or timeline.tape is None or timeline.pauses:
            return False
        now = timeline.clock()
        self._slower_steps = self._slower_steps + 1 if now - self._step_began > self._slow_ns else 0
        if now >= self._deadline or self._slower_steps >= SLOWER_STEPS:
            return False
        self._left -= 1
        self._step_began = now
        self._ends.append((len(timeline.tape), now, stepped, samples))
        return True

    def settle(self, step: Step, tape: list[Any]) -> list[bool]:
        """Book the finished steps, and play the open one's marks. `step` then stands for the open one.

        Returns, for each finished step, whether it stepped an optimizer.
        """
        timeline, books, sampler = self._timeline, self._books, self._sampler
        ends, self._ends, self._left = self._ends, [], 0
        groups: defaultdict[Pattern, list[TapedStep]] = defaultdict(list)
        position = 0
        for number, (length, end, stepped, samples) in enumerate(ends):
            # The first step began in the timeline, and a region may be open across steps.
            is_plain = number and timeline.top is timeline.base
            if is_plain and (pattern := self._patterns.find(tape[position:length:2])):
                times = [timeline.last, *tape[position + 1 : length : 2], end]
                groups[pattern].append((step.index, times, stepped, samples))
                timeline.last = end
                sampler.done(end - times[0], stepped, ordinary=True)
            else:
                timeline.play_all(tape[position:length])
                books.add_step(step, timeline.cut(end), samples, stepped, False)
            sampler.begin(step.booked)
            step.index += 1
            position = length
        for pattern, steps in groups.items():
            books.add_alike(step.booked, pattern, steps)
        timeline.play_all(tape[position:])
        return [stepped for _, _, stepped, _ in ends]
