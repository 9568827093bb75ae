"""What held memory at the peak of one step, for as long as that stands for the steps that follow."""

from msgspec.structs import replace

from ..._events.rows import SampledTree
from ..._record.model import Memory, MemoryReading
from .blocks import BEFORE, Block, Holdings, alive, name_of, peak_of
from .recomputed import host_free_bytes, recomputed_bytes
from .recording import Recording
from .state import ACTIVATIONS

# What is still there this many steps later is not merely waiting for its successor.
_RETAINED_STEPS = 3
# A result is out of date once the allocator's figures have moved by this share of it.
_DRIFT = 0.02
# The process's size also moves with the heap's own caching.
_RESIDENT_DRIFT = 0.1


class Peak:
    def __init__(self, recording: Recording, blocks: list[Block], epoch: int, last: "Peak | None") -> None:
        when, frame = peak_of(blocks)
        self._holdings = Holdings.of(alive(blocks, when))
        recomputed = recomputed_bytes(blocks)
        self.memory: Memory = replace(
            recording.summary(self._holdings, epoch),
            row=name_of(frame.node) if frame else None,
            retained=last.memory.retained if last else (),
            recomputed=recomputed,
            host_free=host_free_bytes() if recomputed else None,
        )
        self.stepped = recording.step.stepped
        self.optimizer_entries = recording.optimizer_entries
        self.places = recording.places
        self.taken_at = recording.step.end_ns
        self.is_outdated = self.memory.activations is None and self.memory.parameters > 0
        # What the step found allocated that is no module's or optimizer's.
        self._carried = sum(b.padding + b.bytes * (not b.shares) for b in alive(blocks, BEFORE))
        self._recording: Recording | None = recording
        self._first: tuple[MemoryReading, int] | None = None

    def compare(self, reading: MemoryReading, allocator_peak: int | None) -> None:
        """With a reading before a later step."""
        if self._recording is not None and reading.step >= self._recording.step.index + _RETAINED_STEPS:
            self.memory = replace(self.memory, retained=Holdings.of(self._recording.retained()).largest())
            self._recording = None
        first, first_peak = self._first = self._first or (reading, allocator_peak or 0)
        if reading.allocated is not None and first.allocated is not None:
            moved = max(abs(reading.allocated - first.allocated), (allocator_peak or 0) - first_peak)
            self.is_outdated |= moved > _DRIFT * self.memory.total
        elif reading.resident and first.resident:
            self.is_outdated |= reading.resident - first.resident > _RESIDENT_DRIFT * first.resident

    def carried(self, latest: MemoryReading | None) -> int:
        """The bytes that a step now finds allocated, besides state: as then, and any growth since."""
        if not (latest and self._first):
            return self._carried
        return max(0, self._carried + (latest.allocated or 0) - (self._first[0].allocated or 0))

    def add_columns(self, tree: SampledTree) -> None:
        """Like any additive column, they are sums over the tree's steps."""
        held, activations = [0] * len(tree.nodes), [0] * len(tree.nodes)
        for position, kind, amount in self._holdings.by_row(tree.nodes):
            held[position] += amount * tree.steps
            activations[position] += amount * tree.steps * (kind == ACTIVATIONS)
        tree.columns["self_peak_bytes"] = list(held)
        if self.memory.activations is not None:
            tree.columns["self_activation_bytes"] = list(activations)
