"""GPU time from held events.

The time between two events on a queue is the work between them, plus any time in which the GPU waited
for the host. So the GPU is held behind the host, with spin kernels in intervals of the profiler's own,
and an interval counts only if all its work was queued before the GPU reached it.
"""

import sys
from collections import Counter
from dataclasses import dataclass, field
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from ..._progress import progress
from ..detail import MAX_MARKS, Listener
from ..nodes import Node
from ..timeline import Cells, cell_of
from ..torch_private import never_compiled
from .habits import Habit, HeldClock
from .idle import Stretch, explain_idle

_UNKNOWN_NS = 3_000_000  # the host time assumed for a gap that was never seen
_SAFETY = 1.3
_MARGIN_NS = 300_000
_TOP_UP_NS = 500_000  # held beyond the need, so that not every mark spins
_LONGEST_HOLD_NS = 100_000_000
_LONGEST_DATA_HOLD_NS = 2_000_000  # a loader's wait varies too much to be worth holding through
_TRUST = 0.9  # the share of a gap's last GPU time that is counted on as lead
_BLOCKED_NS = 50_000
_NEGLIGIBLE_NS = 30_000
_FASTEST_GHZ = 5.0
_MAX_TICKS = 5_000
_LAUNCH_NS = 3_000  # no kernel is launched in less
_NO_KERNEL_NS = 700  # nor run


class _Gap:
    """The time from one mark to the next."""

    __slots__ = ("node", "habit", "start", "since", "parts", "stretches", "host_ns", "starved", "elsewhere")

    def __init__(self, node: Node, habit: Habit) -> None:
        self.node = node
        self.habit = habit
        self.start: Any = None
        self.since = self.host_ns = 0
        # The events around each part; a gap has several if it had to be held again.
        self.parts: list[tuple[Any, Any]] = []
        # Host time of each finished stretch; all but the gap's last ended in a synchronization.
        self.stretches: list[int] = []
        self.starved = self.elsewhere = False


@dataclass
class Reading:
    """The GPU's side of one held step."""

    cells: Cells = field(default_factory=dict)
    unmeasured: set[Node] = field(default_factory=set)
    other_queue: set[Node] = field(default_factory=set)
    syncs: Counter[Node] = field(default_factory=Counter)
    idle_ns: dict[Node, int] = field(default_factory=dict)
    sync_idle_ns: int = 0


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
        self._probes: list[Any] = []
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
        key = self._phase, node, turn
        habit = self._held.habits.get(key) or self._held.remember(key, Habit([_UNKNOWN_NS], watch=False))
        self.expected_ns += habit.queue_ns or 0
        self._gap = gap = _Gap(node, habit)
        if not on_queue:
            gap.elsewhere = True
        else:
            self._hold(gap, end, habit.host_ns[0])
            if habit.watch and node.label.kind != "data" and sys.getprofile() is None:
                self._watcher, self._ticks, self.watched = get_ident(), 0, True
                sys.setprofile(self._tick)
        gap.since = self._last_tick = self._clock()

    def pause(self) -> None:
        self._close(self._device.on_timed_queue())

    end = pause

    def _hold(self, gap: _Gap, stamp: Any | None, expected_ns: int) -> None:
        """Start a part of the gap, with enough lead for the host to queue all of it."""
        if expected_ns > _LONGEST_DATA_HOLD_NS:
            expected_ns = 0 if gap.node.label.kind == "data" else min(expected_ns, _LONGEST_HOLD_NS)
        if stamp is None:
            stamp = self._stamp()
        lead = self._busy_until - self._clock()
        if (need := expected_ns * _SAFETY + _MARGIN_NS) > lead:
            calibration = self._held.calibration
            ns = need - max(0.0, lead) + _TOP_UP_NS
            self._device.spin(cycles := int(ns * calibration.cycles_per_ns))
            self.spun_ns += ns
            self._busy_until = max(self._busy_until, self._clock()) + ns
            before, stamp = stamp, self._stamp()
            self._spins.append((before, stamp, cycles))
            if not self._probes and (probes := calibration.queue_probes(self._device, self._stamp)):
                self._probes = probes
                return self._hold(gap, probes[-1], expected_ns)
        gap.start = stamp
        return None

    def _close(self, on_queue: bool) -> Any | None:
        """End the open gap. Returns the event that ends it, if there is one."""
        now = self._clock()
        if self._watcher is not None:
            if self._watcher == get_ident() and sys.getprofile() == self._tick:
                sys.setprofile(None)
            self._watcher = None
        gap, self._gap = self._gap, None
        if gap is None:
            return None
        gap.stretches.append(host_ns := gap.host_ns + now - gap.since)
        self._gaps.append(gap)
        if gap.elsewhere or (not on_queue and self._device.is_capturing()):
            gap.elsewhere = True
            return None
        habit = gap.habit
        as_usual = host_ns < _SAFETY * habit.host_ns[0] + _LAUNCH_NS and not gap.parts
        # Half of all gaps only lead from one module to the next, and need no event of their own.
        if as_usual and habit.queue_ns == 0:
            return gap.start
        end = self._stamp()
        gap.parts.append((gap.start, end))
        if (not as_usual or now > self._busy_until - _MARGIN_NS / 2) and self._device.reached(gap.start):
            gap.starved = True
            self._busy_until = now
        elif len(gap.parts) == 1:
            self._busy_until += _TRUST * (habit.queue_ns or 0)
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
        expected = gap.habit.host_ns
        self._hold(gap, end, expected[min(len(gap.stretches), len(expected) - 1)])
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
        elapsed, calibration = self._device.elapsed_ns, self._held.calibration
        if self._probes:
            calibration.read_probes(self._device, self._probes)
        if spins := self._spins[:4]:
            rate = max(cycles / max(elapsed(a, b), 1.0) for a, b, cycles in spins)
            # One bad reading must not turn the next hold into minutes.
            calibration.cycles_per_ns = min(rate, _FASTEST_GHZ)
        del self._stretches[:]
        for gap in progress(self._gaps, "reading GPU events"):
            queue_ns = 0.0
            for start, end in gap.parts:
                queue_ns += max(0.0, elapsed(start, end) - calibration.blank_ns)
            self._learn(gap, queue_ns if queue_ns > _NO_KERNEL_NS else 0)
        self._held.pool += self._events
        self._gaps, self._events, self._spins, self._probes = [], [], [], []

    def _learn(self, gap: _Gap, queue_ns: float) -> None:
        reading, habit, node = self._reading, gap.habit, gap.node
        if gap.elsewhere:
            reading.other_queue.add(node)
            reading.unmeasured.add(node)
        elif gap.starved and queue_ns > _NEGLIGIBLE_NS:
            reading.unmeasured.add(node)
            habit.host_ns, habit.watch = gap.stretches, True
        else:
            habit.host_ns, habit.queue_ns, habit.watch = gap.stretches, queue_ns, len(gap.parts) > 1
        known_ns = 0 if gap.elsewhere else habit.queue_ns or 0
        cell = reading.cells.get(node) or cell_of(reading.cells, node)
        if known_ns:
            cell.self_ns += round(self._held.calibration.kernel_ns(known_ns, habit.allocations or 1))
        if syncs := len(gap.stretches) - 1:
            reading.syncs[node] += syncs
        for turn, host_ns in enumerate(gap.stretches):
            self._stretches.append((node, host_ns, 0 if turn else round(known_ns), turn < syncs))


def _is_torchs(builtin: object) -> bool:
    owner = getattr(builtin, "__self__", None)
    if isinstance(owner, torch.Tensor | torch.Stream | torch.Event):
        return True
    return (getattr(builtin, "__module__", None) or type(owner).__module__).startswith("torch")
