"""Ranks post their epoch summaries to the process group's store, and rank 0 takes those that are there.

No call here waits for another rank, so one that dies holds nobody up.
"""

import os
from dataclasses import dataclass
from typing import Any

from .._analysis.spread import Summary


@dataclass(frozen=True)
class Ranks:
    run_id: str
    rank: int = 0
    world_size: int = 1
    distributed: bool = False
    store: Any = None


def join_run(store: Any, stage: str, rank: int, new_id: str) -> str:
    """The id of the first run that this rank has not been in, and that no rank has ended."""
    while True:
        turn = store.add(f"treeprof/{stage}/runs/{rank}", 1)
        # The first rank to get here names the run for all.
        run_id: str = store.compare_set(f"treeprof/{stage}/id/{turn}", "", new_id).decode()
        if not store.check([f"treeprof/{run_id}/ended"]):
            return run_id


class Exchange:
    def __init__(self, ranks: Ranks) -> None:
        self._store = ranks.store
        self._prefix = f"treeprof/{ranks.run_id}"
        self._world_size = ranks.world_size
        self._posted: list[str] = []

    def _key(self, epoch: int, rank: int) -> str:
        return f"{self._prefix}/{epoch}/{rank}"

    def end_run(self) -> None:
        self._store.set(f"{self._prefix}/ended", "1")

    def post_folder(self, folder: str) -> None:
        self._store.set(f"{self._prefix}/folder", os.fsencode(folder))

    def take_folder(self) -> str | None:
        key = f"{self._prefix}/folder"
        return os.fsdecode(self._store.get(key)) if self._store.check([key]) else None

    def post(self, epoch: int, summary: Summary) -> None:
        self._posted.append(self._key(epoch, summary.rank))
        self._store.set(self._posted[-1], summary.to_bytes())
        # Rank 0 is done with an epoch by the time it closes the next.
        if len(self._posted) > 3:
            self._store.delete_key(self._posted.pop(0))

    def take(self, epoch: int, summaries: dict[int, Summary]) -> bool:
        """Add the summaries that have arrived. Returns whether all are there."""
        keys = [self._key(epoch, rank) for rank in range(self._world_size) if rank not in summaries]
        if keys and not self._store.check(keys):
            keys = [key for key in keys if self._store.check([key])]
        for data in self._store.multi_get(keys) if keys else ():
            summary = Summary.from_bytes(bytes(data))
            summaries[summary.rank] = summary
        return len(summaries) == self._world_size
