"""What became of an epoch's diagnoses in another epoch, and whether the gain was as predicted."""

from collections.abc import Sequence
from operator import attrgetter

from .._record.model import Record
from .analysis import analyse
from .diagnoses.diagnosis import Diagnosis

# Epochs that differ by more than this in length are compared for equal work.
_SAME_LENGTH = 0.1


class Outcome:
    def __init__(self, before: Sequence[Record], after: Sequence[Record]) -> None:
        """Of each run's last whole epoch, since the first has start-up in it."""
        self.before, self.after = (
            next((record for record in reversed(run) if record.complete), run[-1]) for run in (before, after)
        )
        self.gone, self.new = list(analyse(self.before).diagnoses), list(analyse(self.after).diagnoses)
        self.staying: list[Diagnosis] = []  # as they are now
        for same in (attrgetter("cause", "place"), attrgetter("cause", "place.phase", "source")):
            for now in list(self.new):
                if then := next((one for one in self.gone if same(one) == same(now)), None):
                    self.gone.remove(then)
                    self.new.remove(now)
                    self.staying.append(now)

    @property
    def predicted_pct(self) -> float | None:
        gains = [one.gain.pct for one in self.gone if one.gain]
        return min(100.0, sum(gains)) if gains else None

    @property
    def length_ratio(self) -> float:
        """The later epoch's work over the earlier one's: in samples if both have them, or else in steps."""
        (old_steps, old_size), (new_steps, new_size) = _length(self.before), _length(self.after)
        ratio = new_steps / old_steps if old_steps and new_steps else 1.0
        ratio *= new_size / old_size if old_size and new_size else 1.0
        return 1.0 if abs(ratio - 1) <= _SAME_LENGTH else ratio

    @property
    def real_pct(self) -> float | None:
        before_ns = self.before.wall_ns
        return 100 * (1 - self.after.wall_ns / self.length_ratio / before_ns) if before_ns else None


def _length(record: Record) -> tuple[int, float | None]:
    """Its steps, and the samples in one."""
    trees = (record.find(phase, "steps") for phase in {record.phase, "warmup", "probed"})
    main = record.find(record.phase, "steps")
    return sum(
        tree.steps for tree in trees if tree
    ), main.samples / main.steps if main and main.samples else None
