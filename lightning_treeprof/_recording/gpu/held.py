"""GPU time from held events.

The time between two events on a queue is the work between them, plus any time in which the GPU waited
for the host. So the GPU is held behind the host, with spin kernels in intervals of the profiler's own,
and an interval counts only if all its work was queued before the GPU reached it.
"""

import sys
from bisect import bisect_right
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from ..detail import MAX_MARKS, Listener
from ..nodes import Node
from ..torch_private import never_compiled
from .habits import HeldClock
from .reading import Gap, Reading

_UNKNOWN_NS = 3_000_000  # the host time assumed for a gap that was never seen
_SAFETY = 1.3
_MARGIN_NS = 300_000
_TOP_UP_NS = 500_000  # held beyond the need, so that not every mark spins
_LONGEST_HOLD_NS = 100_000_000
_LONGEST_DATA_HOLD_NS = 2_000_000  # a loader's wait varies too much to be worth holding through
_TRUST = 0.9  # the share of a gap's last GPU time that is counted on as lead
_BLOCKED_NS = 50_000
_MAX_TICKS = 5_000
_LAUNCH_NS = 3_000  # no kernel is launched in less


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
        self._gap: Gap | None = None
        self._gaps: list[Gap] = []
        self._events: list[Any] = []
        self._spins: list[tuple[Any, Any, int]] = []
        self._probes: list[Any] = []
        # The host time until which the GPU is sure to have work.
        self._busy_until = 0.0
        # The events that start gaps with known work, and the step's known work before each and in all.
        self._milestones: list[Any] = []
        self._work_before: list[float] = []
        self._work_ns = 0.0
        self._watcher: int | None = None
        self._last_tick = self._ticks = 0
        self._reading = Reading()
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
        self._gap = gap = Gap()
        gap.node = node
        gap.habit = habit = self._held.habits.get(key) or self._held.remember(key, (_UNKNOWN_NS,), False)
        if not on_queue:
            gap.elsewhere = True
            gap.since = self._clock()
            return
        gap.start, gap.since = end, self._clock()
        if end is None or gap.since + habit.host_ns[0] * _SAFETY + _MARGIN_NS > self._busy_until:
            self._hold(gap, end, habit.host_ns[0])
        if habit.watch and node.label.kind != "data" and sys.getprofile() is None:
            self._watcher, self._ticks, self._last_tick = get_ident(), 0, gap.since
            self.watched = True
            sys.setprofile(self._tick)

    def pause(self) -> None:
        self._close(self._device.on_timed_queue())

    end = pause

    def _hold(self, gap: Gap, stamp: Any | None, expected_ns: int) -> None:
        """Start a part of the gap, with enough lead for the host to queue all of it."""
        if expected_ns > _LONGEST_DATA_HOLD_NS:
            expected_ns = 0 if gap.node.label.kind == "data" else min(expected_ns, _LONGEST_HOLD_NS)
        if stamp is None:
            stamp = self._stamp()
        need = expected_ns * _SAFETY + _MARGIN_NS
        lead = self._busy_until - self._clock()
        if need > lead and not self._has_backlog(need):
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
        gap.start, gap.since = stamp, self._clock()
        return None

    def _has_backlog(self, need: float) -> bool:
        """Whether real work already holds the GPU for that long, as it does where the host runs ahead."""
        index = bisect_right(self._work_before, self._work_ns - need - _TOP_UP_NS) - 1
        now = self._clock()
        if index < 0 or self._device.reached(self._milestones[index]):
            return False
        self._busy_until = now + self._work_ns - self._work_before[index]
        return True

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
        gap.stretches += (host_ns := gap.host_ns + now - gap.since,)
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
        gap.parts += ((gap.start, end),)
        self.expected_ns += habit.queue_ns or 0
        if (not as_usual or now > self._busy_until - _MARGIN_NS / 2) and self._device.reached(gap.start):
            gap.starved = True
            self._busy_until = now
        elif habit.queue_ns and len(gap.parts) == 1:
            self._milestones.append(gap.start)
            self._work_before.append(self._work_ns)
            self._work_ns += _TRUST * habit.queue_ns
            self._busy_until += _TRUST * habit.queue_ns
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

    def _renew(self, gap: Gap, now: int, *, in_torch: bool) -> None:
        if not self._device.reached(gap.start):
            return
        drained = now - self._last_tick > _BLOCKED_NS and self._device.is_idle()
        end = self._stamp()
        gap.parts += ((gap.start, end),)
        if drained and in_torch:
            gap.stretches += (gap.host_ns + self._last_tick - gap.since,)
            gap.host_ns = 0
        else:
            gap.host_ns += now - gap.since
            gap.starved |= drained
        self._busy_until = now
        expected = gap.habit.host_ns
        self._hold(gap, end, expected[min(len(gap.stretches), len(expected) - 1)])

    def is_done(self, *, wait: bool) -> bool:
        if self._events and wait:
            self._device.wait(self._events[-1])
        return not self._events or self._device.reached(self._events[-1])

    def read(self) -> Reading:
        """Only once the step is done."""
        self._absorb()
        self._reading.finish()
        return self._reading

    def _absorb(self) -> None:
        """Sum the finished gaps in place, and give their events back to the pool."""
        self._held.calibration.read(self._device, self._probes, self._spins[:4])
        self._reading.add(self._gaps, self._held)
        self._held.pool += self._events
        self._gaps, self._events, self._spins, self._probes = [], [], [], []
        self._milestones, self._work_before = [], []


def _is_torchs(builtin: object) -> bool:
    owner = getattr(builtin, "__self__", None)
    if isinstance(owner, torch.Tensor | torch.Stream | torch.Event):
        return True
    return (getattr(builtin, "__module__", None) or type(owner).__module__).startswith("torch")
