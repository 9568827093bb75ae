"""Jobs that a careful person would leave as they are, drawn from a seed."""

import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import lightning as L
import torch
import torchmetrics
from lightning.pytorch import callbacks, loggers
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .case import Job

_CLASSES, _WORDS, _LENGTH = 10, 500, 48


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x))))))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2, self.attn = nn.LayerNorm(width), nn.LayerNorm(width), Attention(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Text(nn.Module):
    def __init__(self, width: int, body: nn.Module) -> None:
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(_WORDS, width), body, nn.Linear(width, _CLASSES)

    def forward(self, words: Tensor) -> Tensor:
        states = self.body(self.embedding(words))
        return self.head((states[0] if isinstance(states, tuple) else states).mean(1))


class UNet(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, width, 3, padding=1), nn.Linear(width, _CLASSES)
        self.down, self.up = (nn.ModuleList(Residual(width) for _ in range(min(3, depth))) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.stem(x)]
        for block in self.down:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(nn.functional.interpolate(x, scale_factor=2) + skips.pop())
        return self.head(x.mean((2, 3)))


def _mlp(width: int, depth: int) -> nn.Module:
    hidden = (layer for _ in range(depth) for layer in (nn.Linear(6 * width, 6 * width), nn.ReLU()))
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 6 * width), *hidden, nn.Linear(6 * width, _CLASSES))


def _resnet(width: int, depth: int) -> nn.Module:
    """Its stages differ in size, so alike blocks do not take alike times."""
    layers: list[nn.Module] = [nn.Conv2d(3, width // 4, 3, padding=1)]
    for size in (width // 4, width // 2):
        layers += [*(Residual(size) for _ in range(depth // 2)), nn.Conv2d(size, 2 * size, 3, 2, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, _CLASSES))


def _encoder(width: int, depth: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
    return Text(width, nn.TransformerEncoder(layer, depth))


# How to make each from a width and a depth, whether it reads text, and its batch size.
_MODELS: dict[str, tuple[Callable[[int, int], nn.Module], bool, int]] = {
    "mlp": (_mlp, False, 128),
    "resnet": (_resnet, False, 24),
    "unet": (lambda width, depth: UNet(width // 4, depth), False, 16),
    "transformer": (lambda w, depth: Text(w, nn.Sequential(*(Block(w) for _ in range(depth)))), True, 8),
    "encoder": (_encoder, True, 8),
    "lstm": (lambda width, depth: Text(width, nn.LSTM(width, width, depth, batch_first=True)), True, 16),
    "gru": (lambda width, depth: Text(width, nn.GRU(width, width, depth // 2, batch_first=True)), True, 16),
}
_OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=1e-3, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": lambda parameters: torch.optim.AdamW(parameters, fused=True),
}


class Plan(NamedTuple):
    seed: int
    model: str
    width: int
    depth: int
    optimizer: str
    epochs: int
    epoch_s: float
    workers: int
    validates: bool
    varies_lengths: bool
    accumulation: int
    clips: bool
    logger: str | None
    # A progress bar, a checkpoint each epoch, a summary and a sanity check, as a Trainer has by default.
    has_defaults: bool


def plan(seed: int) -> Plan:
    pick = random.Random(seed).choice
    return Plan(
        seed,
        list(_MODELS)[seed % len(_MODELS)],
        pick([48, 64, 96, 128]),
        pick([2, 3, 4, 6]),
        pick(list(_OPTIMIZERS)),
        *pick([(1, 3.0), (2, 1.5), (2, 1.5), (3, 1.0), (8, 0.3), (20, 0.1)]),
        workers=pick([0, 0, 0, 0, 1]),
        validates=pick([True, True, False]),
        varies_lengths=pick([True, False]),
        accumulation=pick([1, 1, 1, 2, 4]),
        clips=pick([True, False]),
        logger=pick(["tensorboard", "tensorboard", "csv", None]),
        has_defaults=pick([True, True, False]),
    )


class Batches(Dataset):
    """Held in memory, and taken a batch at a time. A worker, if there is one, has time to add noise."""

    def __init__(self, plan: Plan, count: int) -> None:
        _, is_text, size = _MODELS[plan.model]
        self.plan, self.count = plan, count
        self.inputs = (
            torch.randint(_WORDS, (8, size, _LENGTH)) if is_text else torch.randn(8, size, 3, 16, 16)
        )
        self.labels = torch.randint(_CLASSES, (8, size))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs = self.inputs[index % 8]
        if not inputs.is_floating_point() and self.plan.varies_lengths:
            inputs = inputs[:, : random.Random(index).randint(_LENGTH // 3, _LENGTH)]
        elif inputs.is_floating_point() and self.plan.workers:
            inputs = inputs.flip(-1) + 0.1 * torch.randn_like(inputs)
        return inputs, self.labels[index % 8]


class Classifier(L.LightningModule):
    def __init__(self, model: str, width: int, depth: int, optimizer: str) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = _MODELS[model][0](width, depth)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=_CLASSES)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        logits = self.net(batch[0])
        self.accuracy(logits, batch[1])
        self.log_dict({"val_loss": nn.functional.cross_entropy(logits, batch[1]), "accuracy": self.accuracy})

    def configure_optimizers(self) -> Any:
        optimizer = _OPTIMIZERS[self.hparams.optimizer](self.parameters())
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def _step_s(module: Classifier, plan: Plan) -> float:
    """In CPU time, which other processes do not stretch."""
    inputs, times = Batches(plan, 1).inputs[0], []
    for _ in range(2):
        start = time.process_time()
        module.net(inputs).sum().backward()
        times.append(time.process_time() - start)
    module.zero_grad()
    return min(times) + 0.002


def make(plan: Plan) -> Job:
    module = Classifier(plan.model, plan.width, plan.depth, plan.optimizer)
    steps = max(4, round(plan.epoch_s / _step_s(module, plan)))
    options = {"batch_size": None, "num_workers": plan.workers, "persistent_workers": plan.workers > 0}
    train = DataLoader(Batches(plan, steps), shuffle=True, **options)
    val = DataLoader(Batches(plan, max(1, steps // 6)), **options) if plan.validates else None
    trainer: dict[str, Any] = {
        "accumulate_grad_batches": plan.accumulation,
        "gradient_clip_val": 1.0 if plan.clips else None,
        "limit_val_batches": None if val else 0,
        "logger": plan.logger is not None,
        "callbacks": [callbacks.LearningRateMonitor()] if plan.logger else [],
    }
    if plan.logger == "csv":
        trainer["logger"] = loggers.CSVLogger(".")
    if plan.has_defaults:
        trainer |= dict.fromkeys(
            ("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), True
        )
        trainer["num_sanity_val_steps"] = 2
    return Job(module, train, val, trainer, plan.epochs)
