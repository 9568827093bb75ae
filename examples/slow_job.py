"""The guide's job, with five faults planted in it. `--fixed` takes them out.

treeprof run --dirpath runs/slow python examples/slow_job.py
treeprof run --dirpath runs/fixed python examples/slow_job.py --fixed
"""

import sys
import time
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

FAULTY = "--fixed" not in sys.argv


def stall(ms: float) -> None:
    if FAULTY and ms:
        time.sleep(ms / 1000)


class Images(Dataset):
    def __len__(self) -> int:
        return 32 * 40

    def __getitem__(self, index: int) -> Tensor:
        stall(0.3)
        return torch.full((256,), index / len(self))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(256, 256), nn.GELU())
        self.forward_ms = self.backward_ms = 0

    def forward(self, x: Tensor) -> Tensor:
        stall(self.forward_ms)
        x = x + self.mlp(x)
        if self.backward_ms:
            x = SlowGradient.apply(x, self.backward_ms)
        return x


class SlowGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ms: float) -> Tensor:
        ctx.ms = ms
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        stall(ctx.ms)
        return gradient, None


class Net(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(8)))
        self.blocks[2].forward_ms = 8
        self.blocks[4].backward_ms = 6

    def on_train_epoch_start(self) -> None:
        if self.current_epoch == 2:
            self.blocks[6].forward_ms = 10

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self.blocks(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class Uploader(L.Callback):
    def on_train_batch_end(self, *_: Any) -> None:
        stall(4)


if __name__ == "__main__":
    trainer = L.Trainer(max_epochs=3, accelerator="cpu", callbacks=[Uploader()], enable_progress_bar=False)
    trainer.fit(Net(), DataLoader(Images(), batch_size=32))
