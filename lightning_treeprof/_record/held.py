"""GPU time from held events.

The time between two events on a queue is the work between them, plus any time in which the GPU waited
for the host. So the GPU is held behind the host, with spin kernels in intervals of the profiler's own,
and an interval counts only if all its work was queued before the GPU reached it.
"""

import statistics
import sys
from collections import Counter
from dataclasses import dataclass, field
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from .._progress import progress
from .detail import MAX_MARKS, Listener
from .devices import Device
from .idle import Stretch, explain_idle
from .nodes import Node
from .timeline import Cells, Clock, cell_of
from .torch_private import never_compiled

_UNKNOWN_NS = 3_000_000  # the host time assumed for a gap that was never seen
_SAFETY = 1.3
_MARGIN_NS = 300_000
_TOP_UP_NS = 500_000  # held beyond the need, so that not every mark spins
_LONGEST_HOLD_NS = 100_000_000
_LONGEST_DATA_HOLD_NS = 2_000_000  # a loader's wait varies too much to be worth holding through
_TRUST = 0.9  # the share of a gap's last GPU time that is counted on as lead
_WATCH_FROM_NS = 100_000
_BLOCKED_NS = 50_000
_NEGLIGIBLE_NS = 30_000
_MAX_TICKS = 5_000
_CALIBRATION_EVENTS = 6


@dataclass(slots=True)
class _Habit:
    """What one gap between two marks did last time: the n-th gap that a row owns in a step."""

    host_ns: list[int]  # without waiting for the GPU; one entry more than the gap has synchronizations
    watch: bool
    gpu_ns: float | None = None


@dataclass(slots=True)
class _Gap:
    node: Node
    habit: _Habit
    start: Any = None
    since: int = 0
    # (start, end) events of the parts that were queued in time.
    parts: list[tuple[Any, Any]] = field(default_factory=list)
    # Host time of each finished stretch; all but the gap's last ended in a synchronization.
    stretches: list[int] = field(default_factory=list)
    host_ns: int = 0
    starved: bool = False
    elsewhere: bool = False


@dataclass
class Reading:
    """The GPU's side of one held step."""

    cells: Cells = field(default_factory=dict)
    unmeasured: set[Node] = field(default_factory=set)
    other_queue: set[Node] = field(default_factory=set)
    syncs: Counter[Node] = field(default_factory=Counter)
    idle_ns: dict[Node, int] = field(default_factory=dict)
    sync_idle_ns: int = 0


class HeldClock:
    """What outlasts a step: the pool of events, the calibration, and the habits of the model's gaps."""

    def __init__(self, device: Device, clock: Clock) -> None:
        self.device = device
        self.clock = clock
        self.pool: list[Any] = []
        self.cycles_per_ns = 2.0
        self.habits: dict[tuple[str, Node, int], _Habit] = {}


class Rehearsal(Listener):
    """Learns, on a step that leaves the GPU alone, how long the host stays in each gap."""

    def __init__(self, held: HeldClock, phase: str) -> None:
        self._held = held
        self._phase = phase
        self._turns: dict[Node, int] = {}
        self._node: Node | None = None
        self._since = 0

    def moved(self, node: Node) -> None:
        self.pause()
        self._node, self._since = node, self._held.clock()

    def pause(self) -> None:
        if (node := self._node) is None:
            return
        ns = self._held.clock() - self._since
        self._node = None
        self._turns[node] = turn = self._turns.get(node, 0) + 1
        habits, key = self._held.habits, (self._phase, node, turn)
        habit = habits.get(key)
        if habit is None:
            if len(habits) < 4 * MAX_MARKS:
                habits[key] = _Habit([ns], watch=ns > _WATCH_FROM_NS)
        elif len(habit.host_ns) == 1 and ns > 2 * habit.host_ns[0] + 10 * _MARGIN_NS:
            habit.host_ns, habit.watch = [ns], True

    end = pause


class HeldStep(Listener):
    def __init__(self, held: HeldClock, phase: str) -> None:
        # What holding added to the queue, and the step's own GPU time as last measured.
        self.spun_ns = self.expected_ns = 0.0
        self.watched = False
        self._held = held
        self._device = held.device
        self._clock = held.clock
        self._phase = phase
        self._turns: dict[Node, int] = {}
        self._gap: _Gap | None = None
        self._gaps: list[_Gap] = []
        self._events: list[Any] = []
        self._spins: list[tuple[Any, Any, int]] = []
        self._blanks: list[Any] = []
        # The host time until which the GPU is sure to have work.
        self._busy_until = 0.0
        self._watcher: int | None = None
        self._last_tick = self._ticks = 0
        self._reading = Reading()
        self._stretches: list[Stretch] = []
        self._device.bind()

    def _stamp(self) -> Any:
        pool = self._held.pool
        event = self._device.stamp(pool.pop() if pool else None)
        self._events.append(event)
        return event

    def moved(self, node: Node) -> None:
        on_queue = self._device.on_timed_queue()
        end = self._close(on_queue)
        if len(self._gaps) >= MAX_MARKS and on_queue:
            self._device.wait(self._events[-1])
            self._absorb()
            end = None
        self._turns[node] = turn = self._turns.get(node, 0) + 1
        habits, key = self._held.habits, (self._phase, node, turn)
        habit = habits.get(key) or _Habit([_UNKNOWN_NS], watch=False)
        if len(habits) < 4 * MAX_MARKS:
            habits[key] = habit
        self.expected_ns += habit.gpu_ns or 0
        self._gap = gap = _Gap(node, habit, elsewhere=not on_queue)
        if on_queue:
            self._hold(gap, end)
            if habit.watch and node.label.kind != "data" and sys.getprofile() is None:
                self._watcher, self._ticks, self.watched = get_ident(), 0, True
                sys.setprofile(self._tick)
        gap.since = self._last_tick = self._clock()

    def pause(self) -> None:
        self._close(self._device.on_timed_queue())

    end = pause

    def _hold(self, gap: _Gap, stamp: Any | None) -> None:
        """Start a part of the gap, with enough lead for the host to queue all of it."""
        expected = gap.habit.host_ns[min(len(gap.stretches), len(gap.habit.host_ns) - 1)]
        if gap.node.label.kind == "data" and expected > _LONGEST_DATA_HOLD_NS:
            expected = 0
        if stamp is None:
            stamp = self._stamp()
        now = self._clock()
        lack = min(expected * _SAFETY, _LONGEST_HOLD_NS) + _MARGIN_NS - max(0.0, self._busy_until - now)
        if lack > 0:
            cycles = int((lack + _TOP_UP_NS) * self._held.cycles_per_ns)
            self._device.spin(cycles)
            self.spun_ns += lack + _TOP_UP_NS
            self._busy_until = max(self._busy_until, self._clock()) + lack + _TOP_UP_NS
            before, stamp = stamp, self._stamp()
            self._spins.append((before, stamp, cycles))
            if not self._blanks:
                self._blanks = [stamp, *(self._stamp() for _ in range(_CALIBRATION_EVENTS))]
                stamp = self._blanks[-1]
        gap.start = stamp

    def _close(self, on_queue: bool) -> Any | None:
        """End the open gap. Returns the event that ends it, if there is one."""
        if self._watcher is not None:
            if self._watcher == get_ident() and sys.getprofile() == self._tick:
                sys.setprofile(None)
            self._watcher = None
        gap, self._gap = self._gap, None
        if gap is None:
            return None
        now = self._clock()
        gap.stretches.append(gap.host_ns + now - gap.since)
        self._gaps.append(gap)
        if gap.elsewhere or not on_queue:
            gap.elsewhere = True
            return None
        end = self._stamp()
        gap.parts.append((gap.start, end))
        if self._device.reached(gap.start):
            gap.starved = True
            self._busy_until = now
        elif len(gap.parts) == 1:
            self._busy_until += _TRUST * (gap.habit.gpu_ns or 0)
        return end

    @never_compiled
    def _tick(self, _: FrameType, event: str, callee: Any) -> None:
        """Runs at every call and return in a watched gap, to hold again straight after a synchronization.

        Without it, all the host time from an `.item()` to the end of its row would read as GPU time.
        """
        self._ticks += 1
        gap = self._gap
        if gap is None or self._watcher != get_ident() or self._ticks > _MAX_TICKS:
            sys.setprofile(None)
            return
        now = self._clock()
        try:
            if now > self._busy_until - _MARGIN_NS and self._device.on_timed_queue():
                self._renew(gap, now, in_torch=event != "c_return" or _is_torchs(callee))
        except Exception:
            # An error here would surface in the user's code. A real fault recurs at the next mark.
            gap.starved, self._watcher = True, None
            sys.setprofile(None)
        self._last_tick = self._clock()

    def _renew(self, gap: _Gap, now: int, *, in_torch: bool) -> None:
        if not self._device.reached(gap.start):
            return
        drained = now - self._last_tick > _BLOCKED_NS and self._device.is_idle()
        end = self._stamp()
        gap.parts.append((gap.start, end))
        if drained and in_torch:
            gap.stretches.append(gap.host_ns + self._last_tick - gap.since)
            gap.host_ns = 0
        else:
            gap.host_ns += now - gap.since
            gap.starved |= drained
        self._busy_until = now
        self._hold(gap, end)
        gap.since = self._clock()

    def is_done(self, *, wait: bool) -> bool:
        if self._events and wait:
            self._device.wait(self._events[-1])
        return not self._events or self._device.reached(self._events[-1])

    def read(self) -> Reading:
        """Only once the step is done."""
        self._absorb()
        reading = self._reading
        for node in reading.unmeasured:
            cell_of(reading.cells, node).self_ns = 0
        reading.idle_ns, reading.sync_idle_ns = explain_idle(self._stretches)
        return reading

    def _absorb(self) -> None:
        """Sum the finished gaps in place, learn their habits, and give their events back to the pool."""
        elapsed = self._device.elapsed_ns
        blanks = self._blanks
        blank = statistics.median(map(elapsed, blanks, blanks[1:])) if blanks else 0.0
        spins = [(cycles, elapsed(start, end)) for start, end, cycles in self._spins]
        if spins:
            self._held.cycles_per_ns = max(cycles / max(ns, 1.0) for cycles, ns in spins)
        del self._stretches[:]
        for gap in progress(self._gaps, "reading GPU events"):
            times = [max(0.0, elapsed(start, end) - blank) for start, end in gap.parts]
            self._learn(gap, sum(times))
        self._held.pool += self._events
        self._gaps, self._events, self._spins, self._blanks = [], [], [], []

    def _learn(self, gap: _Gap, gpu_ns: float) -> None:
        reading, habit, node = self._reading, gap.habit, gap.node
        syncs = len(gap.stretches) - 1
        if gap.elsewhere:
            reading.other_queue.add(node)
        elif gap.starved and gpu_ns > _NEGLIGIBLE_NS:
            habit.host_ns, habit.watch = gap.stretches, True
        else:
            habit.host_ns, habit.gpu_ns = gap.stretches, gpu_ns
            habit.watch = len(gap.parts) > 1
        if gap.elsewhere or (gap.starved and gpu_ns > _NEGLIGIBLE_NS):
            reading.unmeasured.add(node)
        known_ns = 0 if gap.elsewhere else round(habit.gpu_ns or 0)
        (reading.cells.get(node) or cell_of(reading.cells, node)).self_ns += known_ns
        if syncs:
            reading.syncs[node] += syncs
        for turn, host_ns in enumerate(gap.stretches):
            self._stretches.append((node, host_ns, 0 if turn else known_ns, turn < syncs))


def _is_torchs(builtin: object) -> bool:
    owner = getattr(builtin, "__self__", None)
    if isinstance(owner, torch.Tensor | torch.Stream | torch.Event):
        return True
    return (getattr(builtin, "__module__", None) or type(owner).__module__).startswith("torch")
