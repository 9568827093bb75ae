"""Datasets and transforms with planted delays. A spawned worker imports this, so it needs only torch."""

import functools
import os
import pickle
import random
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

import lightning_treeprof as tp


def wait(ms):
    time.sleep(ms / 1000)


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


class Slow:
    def __init__(self, ms):
        self.ms = ms

    def __call__(self, x):
        wait(self.ms)
        return x


class Blur(nn.Module):
    def forward(self, x):
        wait(2)
        return x


def flip(x, ms=1):
    wait(ms)
    return x


def slow_collate(samples):
    wait(4)
    return default_collate(samples)


def pipeline():
    return Compose([Slow(3), Blur(), flip, Slow(0.5)])


class Images(Dataset):
    def __init__(self, batches=8, transform=None):
        self.length = 2 * batches
        self.transform = transform or pipeline()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.transform(torch.full((8,), float(index)))


class Stream(IterableDataset):
    def __init__(self, batches=8):
        self.images = Images(batches)

    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id, len(self.images), info.num_workers):
            yield self.images[index]


class Batched(Images):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Annotated(Images):
    def __getitem__(self, index):
        with tp.region("decode"):
            wait(5)
        return super().__getitem__(index)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.rand(8) + random.random() + np.random.rand()


class Shuffled(Compose):
    """It keeps its order from one call to the next."""

    def __call__(self, x):
        random.shuffle(self.transforms)
        return super().__call__(x)


def double(x):
    return 2 * x


def random_pipeline():
    return Compose((Noise(), Shuffled([double, torch.sin, functools.partial(torch.add, other=1)]), abs))


def seed_worker(worker):
    get_worker_info().dataset.offset = worker + random.random()


class Introspective(Images):
    """Each sample says what the worker looks like from inside."""

    def __getitem__(self, index):
        x, dataset = super().__getitem__(index), get_worker_info().dataset
        inner = dataset.transform.transforms[1].transforms
        looks = (
            dataset is self,
            sorted(vars(dataset)),
            any(t is double for t in inner),
            b"treeprof" in pickle.dumps(inner),
        )
        states = random.getstate()[1][-1], int(torch.get_rng_state().sum()), np.random.get_state()[2]
        return x + self.offset, repr(looks), repr(states)


def is_patched():
    fetchers = torch.utils.data._utils.fetch
    methods = Compose.__call__, nn.Module.__call__, nn.Module._call_impl, fetchers._MapDatasetFetcher.fetch
    return any("treeprof" in method.__code__.co_filename for method in methods) or bool(sys.getprofile())


class Watchful(Images):
    def __getitem__(self, index):
        super().__getitem__(index)
        return is_patched()


class Fails:
    def __call__(self, x):
        if x[0] == 6:
            try:
                Compose([{}.__getitem__])("key")
            except KeyError as error:
                raise ValueError("a bad sample") from error
        return x


def dies(x):
    if x[0] == 6:
        os._exit(3)
    return x
