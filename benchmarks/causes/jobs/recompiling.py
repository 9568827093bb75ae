"""Compiled models whose inputs keep changing. The backends need no C++ compiler."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .. import tasks
from ..case import Case, Fixes, Job
from ..tasks import Classifier


class Curriculum(Dataset[tasks.Batch]):
    """Sequences that get longer as training goes on, unless they are padded to the longest."""

    def __init__(self, batch: tasks.Batch, length: int, *, is_padded: bool) -> None:
        self.batch, self.length, self.is_padded, self.served = batch, length, is_padded, 0

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tasks.Batch:
        self.served += 1
        cut = 0 if self.is_padded else max(0, 3 - (self.served + 5) // 25)
        return self.batch[0][:, cut:].clone(), self.batch[1][:, cut:].clone()


def growing_sequences(fixes: Fixes) -> Job:
    task = tasks.text(64, 1, 128)
    net = torch.compile(task.net, backend="eager", dynamic=False)
    data = Curriculum(task.batch, 40, is_padded="recompiling" in fixes)
    return Job(Classifier(net), DataLoader(data, batch_size=None))


def smoothed_loss(net: nn.Module, x: Tensor, labels: Tensor, smoothing: float | Tensor) -> Tensor:
    log_p = net(x).log_softmax(-1)
    return (1 - smoothing) * F.nll_loss(log_p, labels) - smoothing * log_p.mean()


class Annealed(Classifier):
    def __init__(self, net: nn.Module, *, as_tensor: bool) -> None:
        super().__init__(net)
        self.as_tensor, self.loss = (
            as_tensor,
            torch.compile(smoothed_loss, backend="aot_eager", dynamic=False),
        )

    def training_step(self, batch: tasks.Batch, batch_idx: int) -> Tensor:
        smoothing = 0.2 / (1 + (self.global_step + 10) // 25)
        return self.loss(self.net, *batch, torch.tensor(smoothing) if self.as_tensor else smoothing)


def annealed_number(fixes: Fixes) -> Job:
    task = tasks.images(16)
    module: L.LightningModule = Annealed(task.net, as_tensor="recompiling" in fixes)
    return Job(module, task.loader(50))


CASES = [
    Case("recompiling-shapes", ("recompiling",), growing_sequences),
    Case("recompiling-number", ("recompiling",), annealed_number),
]
