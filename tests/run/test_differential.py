"""Generated jobs end the same with and without the profiler."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

import jobs
import lightning as L
import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import WIDTH, load, loader
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_treeprof as tp

LEAVES = ("linear", "shared", "in place", "dropout", "norm", "frozen", "noise")
BRANCHES = ("sequence", "residual", "twice", "checkpoint", "reentrant", "region", "iter", "thread", "direct")

trees = st.recursive(
    st.tuples(st.sampled_from(LEAVES), st.just([])),
    lambda parts: st.tuples(st.sampled_from(BRANCHES), st.lists(parts, min_size=1, max_size=3)),
    max_leaves=6,
)


@dataclass
class Plan:
    parts: list
    batches: int
    accumulate: int
    penalty: bool
    fails_at: int | None
    every_n_steps: int | None
    warmup_steps: int


plans = st.builds(
    Plan,
    parts=st.lists(trees, min_size=1, max_size=3),
    batches=st.integers(2, 5),
    accumulate=st.integers(1, 3),
    penalty=st.booleans(),
    fails_at=st.none() | st.integers(1, 60),
    every_n_steps=st.sampled_from([1, 2, 3, None]),
    warmup_steps=st.integers(0, 2),
)


class PlantedError(Exception):
    pass


class Fuse:
    """Raises at the chosen one of the points that it passes: in forward, backward or between them."""

    def __init__(self, fails_at):
        self.fails_at, self.passed = fails_at, 0

    def __call__(self, *_):
        self.passed += 1
        if self.passed == self.fails_at:
            raise PlantedError(self.passed)


class Part(nn.Module):
    def __init__(self, tree, shared, fuse):
        super().__init__()
        (self.kind, below), self.fuse = tree, fuse
        make = {
            "linear": lambda: nn.Linear(WIDTH, WIDTH),
            "shared": lambda: shared,
            "in place": lambda: nn.ReLU(inplace=True),
            "dropout": lambda: nn.Dropout(0.3),
            "norm": lambda: nn.BatchNorm1d(WIDTH),
            "frozen": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
            "noise": nn.Identity,
        }
        self.inner = nn.Sequential(*(Part(t, shared, fuse) for t in below)) if below else make[self.kind]()

    def forward(self, x):
        self.fuse()
        x = x.tanh() + 0  # A tensor of its own, that may be overwritten.
        if x.requires_grad:
            x.register_hook(self.fuse)
        match self.kind:
            case "noise":
                return self.inner(x).add_(random.random() + np.random.rand())
            case "residual":
                return x + self.inner(x)
            case "twice":
                return self.inner(self.inner(x))
            case "checkpoint" | "reentrant":
                return checkpoint(self.inner, x, use_reentrant=self.kind == "reentrant")
            case "region":
                with tp.region("part"):
                    return self.inner(x)
            case "iter":
                for layer in tp.iter(self.inner, "layers"):
                    x = layer(x)
                return x
            case "thread":
                with ThreadPoolExecutor(1) as pool:
                    return pool.submit(tp.func("aside")(self.inner.forward), x).result()
            case "direct":
                return self.inner.forward(x)
        return self.inner(x)


class Generated(L.LightningModule):
    def __init__(self, plan):
        super().__init__()
        self.fuse, self.stem = Fuse(plan.fails_at), nn.Linear(WIDTH, WIDTH)
        self.parts = nn.Sequential(*(Part(tree, self.stem, self.fuse) for tree in plan.parts))
        # A reentrant checkpoint does not allow autograd.grad.
        self.penalty = plan.penalty and "reentrant" not in repr(plan.parts)

    def forward(self, batch):
        hidden = self.stem(batch)
        loss = self.parts(hidden).square().mean()
        if self.penalty:
            loss = loss + torch.autograd.grad(loss, hidden, create_graph=True)[0].square().mean()
        return loss

    def training_step(self, batch, batch_idx):
        return self(batch)

    def on_train_batch_end(self, *_):
        self.fuse()

    def on_train_epoch_end(self):
        self.fuse()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def plain_loop(model, plan, options):
    optimizer = model.configure_optimizers()
    with tp.profile(model, **options) if options else nullcontext() as prof:
        for _ in range(2):
            for index, batch in enumerate(tp.iter(loader(plan.batches, shuffle=True), "data"), 1):
                model(batch).backward()
                model.fuse()
                if index % plan.accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                if prof:
                    prof.step()
            if prof:
                prof.epoch()


def under_a_trainer(model, plan, options):
    profiler = tp.TreeProfiler(**options) if options else None
    run = jobs.trainer(profiler, max_epochs=2, accumulate_grad_batches=plan.accumulate)
    run.fit(model, loader(plan.batches, shuffle=True))


def outcome(run, plan, options):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model, error = Generated(plan), None
    try:
        run(model, plan, options)
    except PlantedError as raised:
        error = raised.args, raised.__context__
    tensors = {**model.state_dict(), "random state": torch.get_rng_state()}
    tensors |= {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return tensors, (error, model.fuse.passed, random.getstate(), np.random.rand(4).tolist())


def assert_same_outcome(run, plan):
    with tempfile.TemporaryDirectory() as folder:
        options = {"dirpath": folder, "every_n_steps": plan.every_n_steps, "warmup_steps": plan.warmup_steps}
        tensors, rest = outcome(run, plan, options)
        reports = load(folder)
    expected_tensors, expected_rest = outcome(run, plan, None)
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0, equal_nan=True)
    assert rest == expected_rest
    complete = [report.complete for report in reports]
    assert complete in ([[True, True]] if rest[0] is None else [[False], [True, False]])


@settings(max_examples=40)
@given(plans)
def test_a_plain_loop_ends_the_same(plan):
    assert_same_outcome(plain_loop, plan)


@settings(max_examples=20)
@given(plans)
def test_a_fit_ends_the_same(plan):
    assert_same_outcome(under_a_trainer, plan)
