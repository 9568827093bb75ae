"""This process's place among the ranks. Agreeing on a run id takes no collective call."""

import time
import uuid

import torch.distributed as dist

from .. import _torch_private as torch_private
from .._faults import Faults
from .._output.exchange import Ranks, join_run


def find_ranks(stage: str, faults: Faults, rank: int | None = None, world_size: int | None = None) -> Ranks:
    # uuid4 reads the system's randomness, so no generator of the user's moves.
    run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    distributed = dist.is_available() and dist.is_initialized()
    if rank is None or world_size is None:
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
    store = None
    if distributed and world_size > 1:
        with faults.guard("reaching the other ranks"):
            if (found := torch_private.default_store()) is not None:
                run_id, store = join_run(found, stage, rank, run_id), found
    return Ranks(run_id, rank, world_size, distributed, store)
