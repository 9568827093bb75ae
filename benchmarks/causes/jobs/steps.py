"""Jobs whose steps are slow on the host: waste in Python, debugging aids, stalls, growth and busy cores."""

import copy
import difflib
import gc
import hashlib
import json
import os
import re
import subprocess
import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...workloads import Block, transformer
from ..case import Case, Fixes, Job

Model = tuple[nn.Module, Tensor, Tensor]  # with a batch's inputs and targets
# A piece of a training step. It gets the module, the logits and the targets.
Extra = Callable[["Classifier", Tensor, Tensor], object]


def mlp(width: int = 512, batch: int = 128) -> Model:
    layers = [nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(4)]
    return (
        nn.Sequential(*layers, nn.Linear(width, 10)),
        torch.randn(batch, width),
        torch.randint(10, (batch,)),
    )


def convnet(width: int = 16, batch: int = 8, size: int = 32, depth: int = 4) -> Model:
    blocks = [
        nn.Sequential(nn.Conv2d(width if n else 3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        for n in range(depth)
    ]
    net = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    return net, torch.randn(batch, 3, size, size), torch.randint(10, (batch,))


def gpt(width: int = 64, layers: int = 3, batch: int = 4, length: int = 64) -> Model:
    tokens = torch.randint(256, (batch, length))
    return transformer(width, layers), tokens, tokens.roll(-1, 1)


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, extras: list[Extra]) -> None:
        super().__init__()
        self.net, self.extras = net, extras
        self.kept: list[Any] = []

    def training_step(self, batch: tuple[Tensor, Tensor], index: int) -> Tensor:
        inputs, targets = batch
        logits = self.net(inputs).flatten(0, -2)
        for extra in self.extras:
            extra(self, logits.detach(), targets.flatten())
        return F.cross_entropy(logits, targets.flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


# What can be planted in a step.


def count_confusions(module: Classifier, logits: Tensor, targets: Tensor) -> Tensor:
    table = torch.zeros(logits.shape[-1], logits.shape[-1])
    for row, target in zip(logits, targets, strict=True):
        table[target, row.argmax()] += 1
    return table


def edit_distance(module: Classifier, logits: Tensor, targets: Tensor) -> int:
    guesses, truths = logits.argmax(-1).tolist(), targets.tolist()
    costs = list(range(len(truths) + 1))
    for i, guess in enumerate(guesses, 1):
        previous, costs = costs, [i]
        for j, truth in enumerate(truths):
            costs.append(min(previous[j] + (guess != truth), previous[j + 1] + 1, costs[j] + 1))
    return costs[-1]


_SETTINGS = {f"layer{n}": {"rate": n / 7, "tags": ["a", "b", n], "inner": {"on": True}} for n in range(400)}
_TEXT = " ".join(f"Word{n * 7919 % 1009}," for n in range(12_000))


def copy_settings(module: Classifier, logits: Tensor, targets: Tensor) -> object:
    return copy.deepcopy(_SETTINGS)


def clean_prompts(module: Classifier, logits: Tensor, targets: Tensor) -> list[str]:
    return sorted({re.sub(r"\W", "", word).lower() for word in _TEXT.split()})


def collect(module: Classifier, logits: Tensor, targets: Tensor) -> None:
    gc.collect()


def collect_now_and_then(module: Classifier, logits: Tensor, targets: Tensor) -> None:
    if module.global_step % 25 == 12:
        gc.collect()


def make_records(module: Classifier, logits: Tensor, targets: Tensor) -> None:
    """Objects that live for some steps bring on collections of the oldest generation."""
    module.kept = [*module.kept[-5:], [[n] for n in range(15_000)]]


def empty_cache(module: Classifier, logits: Tensor, targets: Tensor) -> None:
    torch.cuda.empty_cache()


def compress_weights(module: Classifier, logits: Tensor, targets: Tensor) -> None:
    if module.global_step % 20 == 19:
        for weight in module.parameters():
            zlib.compress(weight.detach().numpy().tobytes())


def compare_samples(module: Classifier, logits: Tensor, targets: Tensor) -> None:
    if module.global_step % 7 == 0:
        difflib.SequenceMatcher(None, _TEXT[:1500], _TEXT[2000:3500], autojunk=False).ratio()


def running_accuracy(module: Classifier, logits: Tensor, targets: Tensor) -> float:
    module.kept += zip(logits.argmax(-1).tolist() * 25, targets.tolist() * 25, strict=True)
    return sum(guess == truth for guess, truth in module.kept) / len(module.kept)


def dump_history(module: Classifier, logits: Tensor, targets: Tensor) -> str:
    module.kept.append({"step": module.global_step, "logits": logits.flatten()[:100].tolist()})
    return json.dumps(module.kept)


def verify_after_warmup(module: Classifier, logits: Tensor, targets: Tensor) -> None:
    if module.global_step >= 95:
        hashlib.sha512(bytes(6_000_000)).digest()


class MaskedBlock(Block):
    def forward(self, x: Tensor) -> Tensor:
        size = 5 * x.shape[1]
        self.mask = torch.tensor([[float(j <= i) for j in range(size)] for i in range(size)])
        return super().forward(x)


class Stage(nn.Module):
    def __init__(self, inner: nn.Module, statistic: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.inner, self.statistic = inner, statistic

    def forward(self, x: Tensor) -> Tensor:
        if self.statistic:
            self.latest = self.statistic(x.detach())
        return self.inner(x)


class Neighbours(L.Callback):
    """Other processes that keep cores busy."""

    def __init__(self, count: int) -> None:
        self.count = count

    def setup(self, *_: object, **__: object) -> None:
        spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
        self.processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(self.count)]

    def teardown(self, *_: object, **__: object) -> None:
        for process in self.processes:
            process.kill()
            process.wait()


# A plant changes a job, and is told whether its cause is fixed and by which diagnosis.
Plant = Callable[[Job, bool, dict[str, Any] | None], None]


def each_step(extra: Extra) -> Plant:
    return lambda job, fixed, _: None if fixed else job.module.extras.append(extra)


def churn(job: Job, fixed: bool, _: object) -> None:
    job.module.extras.append(make_records)
    if fixed:
        gc.freeze()
        gc.set_threshold(100_000)


def masked_block(job: Job, fixed: bool, _: object) -> None:
    if not fixed:
        job.module.net[2] = MaskedBlock(job.module.net[0].embedding_dim)


def one_stage_with(statistic: Callable[[Tensor], Tensor]) -> Plant:
    def plant(job: Job, fixed: bool, _: object) -> None:
        for n in range(4):
            job.module.net[n] = Stage(job.module.net[n], statistic if n == 2 and not fixed else None)

    return plant


checking_stage = one_stage_with(lambda x: torch.linalg.matrix_rank(x.reshape(256, -1)))
sorting_stage = one_stage_with(lambda x: x.double().flatten().sort().values[::1000])


def anomaly(job: Job, fixed: bool, _: object) -> None:
    job.trainer["detect_anomaly"] = not fixed


def launch_blocking(job: Job, fixed: bool, _: object) -> None:
    os.environ["CUDA_LAUNCH_BLOCKING"] = "0" if fixed else "1"


def crowded(cores: int, threads: int, neighbours: int) -> Plant:
    def plant(job: Job, fixed: bool, diagnosis: dict[str, Any] | None) -> None:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        advice = re.search(r"set_num_threads\((\d+)\)", diagnosis["fix"]) if diagnosis else None
        torch.set_num_threads(int(advice[1]) if advice else min(threads, cores) if fixed else threads)
        job.trainer["callbacks"] = [Neighbours(0 if fixed and not advice else neighbours)]

    return plant


def case(
    name: str,
    model: Callable[[], Model],
    steps: int = 40,
    epochs: int = 2,
    on_gpu: bool = False,
    cores: int = 1,
    **plants: Plant,
) -> Case:
    def make(fixes: Fixes) -> Job:
        net, *batch = model()
        job = Job(Classifier(net, []), [], trainer={"logger": False}, epochs=epochs)
        for cause, plant in plants.items():
            plant(job, cause in fixes, fixes.get(cause))
        job.train = _Batches(tuple(tensor.cuda() if on_gpu else tensor for tensor in batch), steps)
        return job

    return Case(name, tuple(plants), make, on_gpu=on_gpu, cores=cores)


class _Batches:
    def __init__(self, batch: tuple[Tensor, ...], steps: int) -> None:
        self.batch, self.steps = batch, steps

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Any:
        return iter([self.batch] * self.steps)


wide_convnet, deep_gpt = partial(convnet, 32, 4, 32), partial(gpt, 32, 6, 2, 32)
wide_gpt = partial(gpt, 128, 2, 4, 48)
narrow_mlp, large_mlp = partial(mlp, 256, 256), partial(mlp, 1024, 256)
gpu_gpt, gpu_convnet = partial(gpt, 768, 4, 16, 256), partial(convnet, 64, 64, 64, 8)

CASES = [
    case("python-confusions-gpt", partial(gpt, batch=8), 30, python_code=each_step(count_confusions)),
    case("python-edit-distance-mlp", mlp, python_code=each_step(edit_distance)),
    case("python-deepcopy-convnet", convnet, python_code=each_step(copy_settings)),
    case("module-mask-gpt", gpt, 30, slow_module=masked_block),
    case("module-rank-convnet", convnet, slow_module=checking_stage),
    case("anomaly-gpt", deep_gpt, 12, anomaly_mode=anomaly),
    case("anomaly-convnet", wide_convnet, 30, anomaly_mode=anomaly),
    case("anomaly-mlp", narrow_mlp, anomaly_mode=anomaly),
    case("gc-each-step-mlp", mlp, 4, garbage_collection=each_step(collect)),
    case("gc-now-and-then-gpt", gpt, 75, garbage_collection=each_step(collect_now_and_then)),
    case("gc-churn-convnet", convnet, garbage_collection=churn),
    case("stall-compress-mlp", mlp, 80, periodic_stall=each_step(compress_weights)),
    case("stall-compare-convnet", convnet, 56, periodic_stall=each_step(compare_samples)),
    case("growth-accuracy-mlp", narrow_mlp, 12, 8, growing_step=each_step(running_accuracy)),
    case("growth-history-gpt", gpt, 80, growing_step=each_step(dump_history)),
    case("growth-shift-convnet", convnet, 70, growing_step=each_step(verify_after_warmup)),
    case("cores-neighbour-convnet", convnet, cpu_contention=crowded(1, 1, 1)),
    case("cores-neighbours-gpt", gpt, 25, cpu_contention=crowded(1, 1, 2)),
    case("cores-threads-gpt", gpt, 30, cores=2, cpu_contention=crowded(2, 16, 0)),
    case("cores-threads-mlp", large_mlp, 12, cores=2, cpu_contention=crowded(2, 4, 0)),
    case("cores-threads-convnet", convnet, 20, cpu_contention=crowded(1, 8, 0)),
    case("cores-shared-mlp", mlp, 8, cores=4, cpu_contention=crowded(4, 4, 2)),
    case("cores-shared-convnet", wide_convnet, 8, cores=3, cpu_contention=crowded(3, 3, 2)),
    case("python-prompts-gpt", wide_gpt, 40, python_code=each_step(clean_prompts)),
    case("module-sort-mlp", narrow_mlp, 80, slow_module=sorting_stage),
    case("anomaly-wide-gpt", wide_gpt, 20, anomaly_mode=anomaly),
    case("stall-compare-gpt", wide_gpt, 49, periodic_stall=each_step(compare_samples)),
    case("growth-history-convnet", wide_convnet, 30, 5, growing_step=each_step(dump_history)),
    case("cores-threads-wide-gpt", wide_gpt, 15, cpu_contention=crowded(1, 4, 0)),
    case(
        "mixed-stall-python-mlp", mlp, 60,
        python_code=each_step(clean_prompts), periodic_stall=each_step(compress_weights),
    ),
    case(
        "mixed-anomaly-module-gc-gpt", gpt, 25,
        anomaly_mode=anomaly, slow_module=masked_block, garbage_collection=each_step(collect_now_and_then),
    ),
    case("cuda-empty-cache-gpt", gpu_gpt, 30, on_gpu=True, garbage_collection=each_step(empty_cache)),
    case("cuda-empty-cache-convnet", gpu_convnet, 30, on_gpu=True, garbage_collection=each_step(empty_cache)),
    case("cuda-blocking-gpt", gpu_gpt, 30, on_gpu=True, anomaly_mode=launch_blocking),
    case("cuda-blocking-convnet", gpu_convnet, 30, on_gpu=True, anomaly_mode=launch_blocking),
    case("cuda-anomaly-gpt", gpu_gpt, 14, on_gpu=True, anomaly_mode=anomaly),
    case("cuda-module-convnet", gpu_convnet, 30, on_gpu=True, slow_module=sorting_stage),
]  # fmt: skip
