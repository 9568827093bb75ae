"""The guide's job: a small vision transformer, with three common mistakes. `--fixed` mends them.

treeprof run --dirpath runs/slow python examples/slow_job.py
treeprof run --dirpath runs/fixed python examples/slow_job.py --fixed
"""

import sys
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
WIDTH, CLASSES = 128, 10


class Denoise(nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        patches = nn.functional.pad(image, (1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1)
        return patches.flatten(3).median(3).values


class Images(Dataset):
    def __init__(self) -> None:
        self.denoise = Denoise()

    def __len__(self) -> int:
        return 16 * 50

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label = index % CLASSES
        return self.denoise(torch.randn(3, 48, 48) + label / CLASSES)[:, 8:40, 8:40], label


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 8, stride=8)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Linear(WIDTH, CLASSES)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        tokens = self.blocks(self.patches(batch[0]).flatten(2).transpose(1, 2))
        return nn.functional.cross_entropy(self.head(tokens.mean(1)), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4, fused=True)


class WeightMonitor(L.Callback):
    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        if not FIXED or trainer.global_step % trainer.log_every_n_steps == 0:
            weights = torch.cat([weight.detach().flatten() for weight in module.parameters()])
            module.log("median_weight", weights.abs().median())


if __name__ == "__main__":
    torch.set_num_threads(1)
    loader = DataLoader(Images(), batch_size=16, num_workers=1 if FIXED else 0, persistent_workers=FIXED)
    checkpoints = ModelCheckpoint(every_n_train_steps=20 if FIXED else 2)
    trainer = L.Trainer(
        max_epochs=2, accelerator="cpu", callbacks=[WeightMonitor(), checkpoints], enable_progress_bar=False
    )
    trainer.fit(Classifier(), loader)
