"""Loaders that are too slow, and workers that start again and again."""

import io
import re
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .. import tasks
from ..case import Case, Fixes, Job
from ..tasks import Classifier, suggested

_PERSISTENT = {"persistent_workers": True}


class Photos(Dataset[tuple[Tensor, int]]):
    """JPEG files in memory, augmented as for ImageNet."""

    def __init__(self, length: int, size: int, stored_size: int = 160) -> None:
        from PIL import Image
        from torchvision import transforms as T

        file, rng = io.BytesIO(), np.random.default_rng(0)
        pixels = rng.integers(256, size=(stored_size // 4, stored_size // 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((stored_size, stored_size)).save(file, "JPEG")
        self.length, self.jpeg, self.open = length, file.getvalue(), Image.open
        self.transform = T.Compose([T.RandAugment(), T.RandomResizedCrop(size), T.ToTensor()])

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(self.open(io.BytesIO(self.jpeg)).convert("RGB")), index % 10


class Documents(Dataset[tuple[Tensor, Tensor]]):
    """Text that is cleaned and tokenized in Python as it is read."""

    def __init__(self, length: int, words: int, tokens: int = 64) -> None:
        self.length, self.tokens = length, tokens
        self.text = " ".join(f"Word{index % 97}, and" for index in range(words // 2))

    def __len__(self) -> int:
        return self.length

    def tokenize(self, text: str) -> list[int]:
        return [sum(map(ord, word)) % 256 for word in re.findall(r"\w+|\S", text.lower())]

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        ids = torch.tensor(self.tokenize(self.text)[: self.tokens + 1])
        return ids[:-1], ids[1:]


class Batches(Dataset[tasks.Batch]):
    """Whole batches from a store that answers after a delay. Each process has to connect to it first."""

    def __init__(self, batch: tasks.Batch, length: int, read_s: float = 0.0, connect_s: float = 0.0) -> None:
        self.batch, self.length, self.read_s, self.connect_s = batch, length, read_s, connect_s

    def __len__(self) -> int:
        return self.length

    def connect(self, worker: int) -> None:
        time.sleep(self.connect_s)

    def __getitem__(self, index: int) -> tasks.Batch:
        time.sleep(self.read_s)
        return self.batch[0].clone(), self.batch[1].clone()

    def loader(self, **options: Any) -> DataLoader[tasks.Batch]:
        return DataLoader(self, batch_size=None, worker_init_fn=self.connect, **options)


def workers(fixes: Fixes, now: int) -> dict[str, Any]:
    options = {"num_workers": now, "persistent_workers": now > 0}
    return suggested(fixes, "data_loading", options, {"num_workers": 3, **_PERSISTENT})


def photos(width: int, size: int, now: int, fixes: Fixes) -> Job:
    loader = DataLoader(Photos(16 * 50, size), batch_size=16, **workers(fixes, now))
    return Job(Classifier(tasks.images(width, size).net), loader)


def documents(width: int, words: int, now: int, fixes: Fixes) -> Job:
    loader = DataLoader(Documents(8 * 50, words), batch_size=8, **workers(fixes, now))
    return Job(Classifier(tasks.text(width).net), loader)


def remote_store(fixes: Fixes) -> Job:
    task = tasks.tabular()
    return Job(Classifier(task.net), Batches(task.batch, 60, read_s=0.035).loader(**workers(fixes, 2)))


def hidden_by_gpu(read_s: float, now: int, fixes: Fixes) -> Job:
    """The GPU works on the last batch while the host waits for the next."""
    torch.set_float32_matmul_precision("high")
    task = tasks.text(1024, 4, 512, 32)
    loader = Batches(task.batch, 30, read_s).loader(pin_memory=True, **workers(fixes, now))
    return Job(Classifier(task.net), loader)


def restarts_each_epoch(fixes: Fixes) -> Job:
    task = tasks.images()
    options = suggested(fixes, "worker_startup", {"num_workers": 2}, _PERSISTENT)
    return Job(Classifier(task.net), Batches(task.batch, 60, connect_s=0.5).loader(**options))


def restarts_for_validation(fixes: Fixes) -> Job:
    task = tasks.text()
    options = suggested(fixes, "worker_startup", {"num_workers": 3}, _PERSISTENT)
    val = Batches(task.batch, 4, connect_s=0.08).loader(**options)
    return Job(Classifier(task.net), task.loader(60), val, {"val_check_interval": 15})


CASES = [
    Case("loading-photos", ("data_loading",), partial(photos, 16, 64, 0), cores=4),
    Case("loading-photos-one-worker", ("data_loading",), partial(photos, 16, 48, 1), cores=4),
    Case("loading-documents", ("data_loading",), partial(documents, 96, 2500, 0), cores=3),
    Case("loading-long-documents", ("data_loading",), partial(documents, 64, 5000, 1), cores=4),
    Case("loading-remote-store", ("data_loading",), remote_store, cores=2),
    Case("loading-gpu-hides-part", ("data_loading",), partial(hidden_by_gpu, 0.07, 0), on_gpu=True, cores=2),
    Case("startup-each-epoch", ("worker_startup",), restarts_each_epoch, cores=2),
    Case("startup-each-validation", ("worker_startup",), restarts_for_validation, cores=3),
]
