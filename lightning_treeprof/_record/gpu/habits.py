"""What timing the GPU remembers from step to step: each gap's habits, and the device's calibration."""

import statistics
from dataclasses import dataclass
from typing import Any

from ..detail import MAX_MARKS, Listener
from ..nodes import Node
from ..timeline import Clock
from .devices import Device

_WATCH_FROM_NS = 400_000
_SLOWDOWN_NS = 3_000_000


@dataclass(slots=True)
class Habit:
    """What one gap between two marks did last time: the n-th gap that a row owns in a step."""

    host_ns: list[int]  # without waiting for the GPU; one entry more than the gap has synchronizations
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

    def read_probes(self, device: Device, events: list[Any]) -> None:
        *blanks, one, many = map(device.elapsed_ns, events, events[1:])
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

    def remember(self, key: tuple[str, Node, int], habit: Habit) -> Habit:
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
        self._node: Node | None = None
        self._since = 0
        self._memory: tuple[int, int] | None = None

    def moved(self, node: Node) -> None:
        self.pause()
        self._node, self._since = node, self._held.clock()

    def pause(self) -> None:
        ns = self._held.clock() - self._since
        node, self._node = self._node, None
        before = self._memory
        if self._left_bytes is not None:
            self._memory = self._held.device.allocated()
        if node is None:
            return
        self._turns[node] = turn = self._turns.get(node, 0) + 1
        key = self._phase, node, turn
        habit = self._held.habits.get(key)
        if habit is None:
            habit = self._held.remember(key, Habit([ns], watch=ns > _WATCH_FROM_NS))
        elif ns > _SLOWDOWN_NS + 2 * habit.host_ns[0] and len(habit.host_ns) == 1:
            habit.host_ns, habit.watch = [ns], True
        if before and self._memory and self._left_bytes is not None:
            # An optimizer allocates for many tensors with each kernel.
            habit.allocations = 0 if node.label.kind == "optimizer" else self._memory[1] - before[1]
            while node is not None and node.direction == "forward":
                self._left_bytes[node] = self._left_bytes.get(node, 0) + self._memory[0] - before[0]
                node = node.parent

    end = pause
