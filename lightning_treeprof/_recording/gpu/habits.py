"""What timing the GPU remembers from step to step: each gap's habits, and the device's calibration."""

import statistics
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ..detail import MAX_MARKS, Listener
from ..nodes import Node
from ..timeline import Clock
from .devices import Device

_WATCH_FROM_NS = 400_000
_SLOWDOWN_NS = 3_000_000
_FASTEST_GHZ = 5.0


@dataclass(slots=True)
class Habit:
    """What one gap between two marks did last time: the n-th gap that a row owns in a step."""

    host_ns: tuple[int, ...]  # without waiting for the GPU; one more than the gap has synchronizations
    watch: bool
    queue_ns: float | None = None
    allocations: int = 0


class Calibration:
    """What an interval between two events holds besides the kernels themselves."""

    _ROUNDS = 5
    _BLANKS = 6
    _KERNELS = 9

    def __init__(self) -> None:
        self.cycles_per_ns = 2.0
        self.blank_ns = 0.0
        self._first_ns = self._between_ns = 0.0
        self._rounds: list[tuple[float, float, float]] = []

    def queue_probes(self, device: Device, stamp: Any) -> list[Any]:
        """Events around nothing, one empty kernel, and several. The GPU must be held."""
        if len(self._rounds) >= self._ROUNDS:
            return []
        events = [stamp() for _ in range(self._BLANKS + 1)]
        for count in (1, self._KERNELS):
            for _ in range(count):
                device.spin(0)
            events.append(stamp())
        return events

    def read(self, device: Device, probes: list[Any], spins: list[tuple[Any, Any, int]]) -> None:
        """Each spin is the events around it, and its cycles."""
        if spins:
            rate = max(cycles / max(device.elapsed_ns(start, end), 1.0) for start, end, cycles in spins)
            # One bad reading must not turn the next hold into minutes.
            self.cycles_per_ns = min(rate, _FASTEST_GHZ)
        if not probes:
            return
        *blanks, one, many = map(device.elapsed_ns, probes, probes[1:])
        self._rounds.append((statistics.median(blanks), one, many))
        self.blank_ns, one, many = map(statistics.median_low, zip(*self._rounds, strict=True))
        period = max(0.0, many - one) / (self._KERNELS - 1)
        # Kernel records put half of an empty kernel's period in the kernel, and half before it.
        self._between_ns = period / 2
        self._first_ns = max(0.0, one - self.blank_ns - period)

    def kernel_ns(self, queue_ns: float, kernels: int) -> float:
        """The time in an interval's kernels, without the microsecond that the GPU takes to start each."""
        return max(0.4 * queue_ns, queue_ns - self._first_ns - kernels * self._between_ns)


class HeldClock:
    def __init__(self, device: Device, clock: Clock) -> None:
        self.device = device
        self.clock = clock
        self.pool: list[Any] = []
        self.calibration = Calibration()
        self.habits: dict[tuple[str, Node, int], Habit] = {}

    def remember(self, key: tuple[str, Node, int], host_ns: tuple[int, ...], watch: bool) -> Habit:
        habit = Habit(host_ns, watch)
        if len(self.habits) < 4 * MAX_MARKS:
            self.habits[key] = habit
        return habit


class Rehearsal(Listener):
    """Learns, on a step that leaves the GPU alone, how long the host stays in each gap.

    Given `left_bytes`, it also asks the allocator at each mark, which is slow. That shows what each
    module's forward leaves allocated, and roughly how many kernels a gap has: about one an allocation.
    """

    def __init__(self, held: HeldClock, phase: str, left_bytes: dict[Node, int] | None) -> None:
        self._held = held
        self._phase = phase
        self._left_bytes = left_bytes
        self._turns: dict[Node, int] = {}
        # For each mark: when it came, the allocator's counts, the new owner, and when that took over.
        self._marks: list[tuple[int, tuple[int, int] | None, Node | None, int]] = []

    def moved(self, node: Node | None) -> None:
        now = self._held.clock()
        if self._left_bytes is None:
            self._marks.append((now, None, node, now))
        else:
            self._marks.append((now, self._held.device.allocated(), node, self._held.clock()))
        if len(self._marks) > MAX_MARKS:
            self._learn()

    def pause(self) -> None:
        self.moved(None)

    def end(self) -> None:
        self.pause()
        self._learn()

    def _learn(self) -> None:
        """All at once, which costs far less than between the model's calls."""
        held, turns, left_bytes = self._held, self._turns, self._left_bytes
        for (_, before, node, since), (until, after, _, _) in pairwise(self._marks):
            if node is None:
                continue
            turns[node] = turn = turns.get(node, 0) + 1
            key, ns = (self._phase, node, turn), until - since
            habit = held.habits.get(key)
            if habit is None:
                habit = held.remember(key, (ns,), ns > _WATCH_FROM_NS)
            elif ns > _SLOWDOWN_NS + 2 * habit.host_ns[0] and len(habit.host_ns) == 1:
                habit.host_ns, habit.watch = (ns,), True
            if before and after and left_bytes is not None:
                # An optimizer allocates for many tensors with each kernel.
                habit.allocations = 0 if node.label.kind == "optimizer" else after[1] - before[1]
                while node is not None and node.direction == "forward":
                    left_bytes[node] = left_bytes.get(node, 0) + after[0] - before[0]
                    node = node.parent
        del self._marks[:-1]
