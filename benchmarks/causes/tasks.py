"""Small models with data of their own, to plant a cause in."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..workloads import transformer
from .case import Fixes

Batch = tuple[Tensor, Tensor]


class Task(NamedTuple):
    net: nn.Module
    batch: Batch

    def loader(self, batches: int) -> DataLoader[Batch]:
        """One that costs next to nothing."""
        return DataLoader([self.batch] * batches, batch_size=None)


def tabular(width: int = 512, batch: int = 128, classes: int = 10) -> Task:
    hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.GELU())]
    net = nn.Sequential(nn.Linear(64, width), nn.GELU(), *hidden, nn.Linear(width, classes))
    return Task(net, (torch.randn(batch, 64), torch.randint(classes, (batch,))))


def images(width: int = 16, size: int = 32, batch: int = 32) -> Task:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10))
    return Task(net, (torch.randn(batch, 3, size, size), torch.randint(10, (batch,))))


def text(width: int = 64, layers: int = 2, length: int = 64, batch: int = 8) -> Task:
    tokens = torch.randint(256, (batch, length + 1))
    return Task(transformer(width, layers), (tokens[:, :-1].clone(), tokens[:, 1:].clone()))


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, metric: nn.Module | None = None) -> None:
        super().__init__()
        self.net, self.metric = net, metric

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        logits, labels = self.net(batch[0]).flatten(0, -2), batch[1].flatten()
        self.log("val_loss", F.cross_entropy(logits, labels))
        if self.metric is not None:
            self.metric.update(logits, labels)
            self.log("val_score", self.metric)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


def suggested(fixes: Fixes, cause: str, now: dict[str, Any], otherwise: dict[str, Any]) -> dict[str, Any]:
    """The settings `now`, with those that the fix's sentence names; `otherwise` if the cause was missed."""
    if cause not in fixes:
        return now
    readers: dict[str, Callable[[str], Any]] = {r"\d+\.\d+": float, r"\d+": int, "True": bool}
    diagnosis, named = fixes[cause], {}
    for pattern, read in readers.items():
        for name, value in re.findall(rf"(\w+)=({pattern})", diagnosis["fix"] if diagnosis else ""):
            named.setdefault(name, read(value))
    return now | (named or otherwise)
