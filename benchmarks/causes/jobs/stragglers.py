"""Jobs on several processes, of which one has more to do."""

import zlib
from functools import partial

from torch import Tensor
from torch.utils.data import DataLoader

from .. import tasks
from ..case import Case, Fixes, Job
from ..tasks import Classifier
from .loading import Batches


class Audited(Classifier):
    """One rank compresses a copy of the weights on every step."""

    def __init__(self, task: tasks.Task, rank: int | None) -> None:
        super().__init__(task.net)
        self.rank = rank

    def archive_weights(self) -> bytes:
        return zlib.compress(b"".join(weights.detach().numpy().tobytes() for weights in self.parameters()), 1)

    def training_step(self, batch: tasks.Batch, batch_idx: int) -> Tensor:
        if self.global_rank == self.rank:
            self.archive_weights()
        return super().training_step(batch, batch_idx)


class FarFromItsData(Classifier):
    def __init__(self, task: tasks.Task, rank: int | None) -> None:
        super().__init__(task.net)
        self.batch, self.rank = task.batch, rank

    def train_dataloader(self) -> DataLoader[tasks.Batch]:
        return Batches(self.batch, 60, 0.01 * (self.global_rank == self.rank)).loader()


def _on_ranks(ranks: int) -> dict[str, object]:
    return {"strategy": "ddp_fork", "devices": ranks, "use_distributed_sampler": False}


def extra_work(rank: int, fixes: Fixes) -> Job:
    task = tasks.text()
    return Job(Audited(task, None if "straggler" in fixes else rank), task.loader(50), trainer=_on_ranks(2))


def slow_disk(fixes: Fixes) -> Job:
    return Job(
        FarFromItsData(tasks.images(32), None if "straggler" in fixes else 2), None, trainer=_on_ranks(3)
    )


CASES = [
    Case("straggler-extra-work", ("straggler",), partial(extra_work, 1), cores=2),
    Case("straggler-rank-0", ("straggler",), partial(extra_work, 0), cores=2),
    Case("straggler-slow-disk", ("straggler",), slow_disk, cores=3),
]
