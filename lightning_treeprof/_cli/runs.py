"""Finds the run, epochs and ranks that a command's RUN argument means."""

import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from .._analysis.spread import Summary, spread_of, summarize
from .._record import storage
from .._record.model import Record
from .._render.lines import printable


@dataclass
class Run:
    run_id: str
    stage: str
    started: float
    # The ranks that each epoch has, and the records of those ranks that were asked for.
    ranks: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    records: dict[tuple[int, int], Record] = field(default_factory=dict)
    summaries: defaultdict[int, dict[int, Summary]] = field(default_factory=lambda: defaultdict(dict))

    def select(self, epoch: int | None, rank: int | None) -> list[Record]:
        """Records by epoch, then rank. A negative epoch counts from the end."""
        epochs = sorted(self.ranks)
        if epoch is not None:
            if epoch not in self.ranks and not -len(epochs) <= epoch < 0:
                raise ValueError(f"the run has no epoch {epoch}; it has {_span(epochs)}")
            epochs = [epochs[epoch] if epoch < 0 else epoch]
        chosen = [r for (e, n), r in sorted(self.records.items()) if e in epochs and rank in (None, n)]
        if not chosen:
            ranks = sorted(set().union(*(self.ranks[e] for e in epochs)))
            raise ValueError(f"the run has no rank {rank} there; it has {_span(ranks)}")
        return [self._with_spread(record) for record in chosen]

    def _with_spread(self, record: Record) -> Record:
        """The stored reports of all ranks know more than rank 0 did while it ran."""
        summaries = self.summaries[record.epoch]
        is_first = record.rank == min(rank for epoch, rank in self.records if epoch == record.epoch)
        if not is_first or len(summaries) < max(2, record.spread.ranks if record.spread else 0):
            return record
        return dataclasses.replace(record, spread=spread_of(summaries.values(), record.world_size))


def _span(numbers: list[int]) -> str:
    is_range = len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1
    return f"{numbers[0]} to {numbers[-1]}" if is_range else ", ".join(map(str, numbers[:20]))


def find_run(path: str, stage: str | None, keep: Callable[[int], bool] | None = None) -> Run:
    """The newest run below `path`, with the records of the ranks that `keep` accepts, or of the lowest.

    Ranks are read one at a time, and the others leave only a summary, so that a thousand fit in memory.
    """
    runs: dict[str, Run] = {}
    for file in storage.find_files(path):
        for record in storage.newest(storage.read_records(file)):
            if stage not in (None, record.stage):
                continue
            run = runs.setdefault(record.run_id, Run(record.run_id, record.stage, record.started))
            run.started = min(run.started, record.started)
            seen = run.ranks[record.epoch]
            if keep is None and seen and record.rank < min(seen):
                del run.records[record.epoch, min(seen)]
            if keep(record.rank) if keep else not seen or record.rank <= min(seen):
                run.records[record.epoch, record.rank] = record
            seen.add(record.rank)
            if record.world_size > 1:
                run.summaries[record.epoch][record.rank] = summarize(record)
    if not runs:
        raise ValueError(
            f"no {stage + ' ' if stage else ''}reports in {path!r}; a run writes its first as an epoch ends"
        )
    newest = max(runs.values(), key=lambda run: run.started)
    if len(runs) > 1:
        note = f"{path} holds {len(runs)} runs; taking the newest, {newest.stage} {newest.run_id}"
        print(f"treeprof: {printable(note)}", file=sys.stderr)
    return newest
