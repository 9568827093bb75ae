"""The memory that activation checkpointing saves, and the room that the host has to do without it."""

import re
from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path

from .. import cgroup
from .blocks import Block

# A container's limit and its use of it, under each version of cgroups.
_LIMITS = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


def recomputed_bytes(blocks: Sequence[Block]) -> int | None:
    """What each recomputation left for backward, summed. Without checkpoints, forward would keep it all."""
    in_order = sorted((block for block in blocks if block.frame), key=lambda block: block.born)
    runs = [(again, list(run)) for again, run in groupby(in_order, _is_recomputed)]
    kept = (b for (again, run), (_, then) in pairwise(runs) if again for b in run if b.freed >= then[0].born)
    return sum(block.bytes for block in kept) or None


def _is_recomputed(block: Block) -> bool:
    return block.frame is not None and block.frame.node.recomputing


def host_free_bytes() -> int | None:
    if (kilobytes := _number_in(Path("/proc/meminfo"), r"MemAvailable:\s*(\d+)")) is None:
        return None
    pairs = ([_number_in(cgroup.ROOT / name, r"(\d+)") for name in names] for names in _LIMITS)
    return max(0, min([1024 * kilobytes, *(limit - used for limit, used in pairs if limit and used)]))


def _number_in(path: Path, pattern: str) -> int | None:
    found = re.search(pattern, cgroup.read(path))
    return int(found[1]) if found else None
