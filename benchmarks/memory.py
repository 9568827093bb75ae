"""Memory: the breakdown against the allocator's own peak, what following a step costs, and later steps.

    python -m benchmarks.memory [--only resnet50 gpt2] [--variants eager compiled]

Each job runs with the profiler. Then the allocator's peak is reset, and read after a step with no profiler.
"""

import argparse
import contextlib
import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import lightning_treeprof as tp
from lightning_treeprof._collectors.memory.collector import MemoryCollector
from lightning_treeprof._collectors.memory.recording import Recording

from . import workloads

MODELS = ("resnet50", "gpt2", "small")
VARIANTS = ("eager", "float32", "float16", "accumulated", "checkpointed", "compiled")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Job:
    """bf16 autocast and AdamW, unless the variant says otherwise."""

    def __init__(self, model: str, variant: str) -> None:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            self.net, self.loss, blocks = _build(model)
        for block in blocks if variant == "checkpointed" else ():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if variant == "compiled":
            self.net.compile()
        self.optimizer = torch.optim.AdamW(self.net.parameters(), lr=1e-5)
        self.scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**20, enabled=variant == "float16")
        self.dtype = {"float32": None, "float16": torch.float16}.get(variant, torch.bfloat16)
        self.accumulation = 4 if variant == "accumulated" else 1

    def step(self, index: int) -> None:
        with torch.autocast(DEVICE, self.dtype, enabled=self.dtype is not None):
            loss = self.loss(self.net)
        self.scaler.scale(loss).backward()
        if (index + 1) % self.accumulation == 0:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()


def _build(model: str) -> tuple[nn.Module, Callable[[nn.Module], Tensor], list[nn.Module]]:
    if model == "resnet50":
        import torchvision

        net, images, labels = (
            torchvision.models.resnet50(),
            torch.randn(64, 3, 224, 224),
            torch.randint(9, (64,)),
        )
        blocks = [block for layer in (net.layer1, net.layer2, net.layer3, net.layer4) for block in layer]
        return net, lambda net: F.cross_entropy(net(images), labels), blocks
    if model == "gpt2":
        import transformers

        net = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
        tokens = torch.randint(50257, (8, 512))
        return net, lambda net: net(tokens, labels=tokens).loss, list(net.transformer.h)
    net, tokens = workloads.transformer(128, 8), torch.randint(256, (8, 64))
    return net, lambda net: F.cross_entropy(net(tokens).flatten(0, 1), tokens.flatten()), list(net[1:-1])


@contextlib.contextmanager
def stopwatch() -> Iterator[dict[str, float]]:
    """The milliseconds spent in the collector: on the steps that it follows, and in its readings."""
    spent = {"follow_ms": 0.0, "poll_ms": 0.0, "polls": 0, "followed": 0}
    methods = [(MemoryCollector, name) for name in ("observe", "finish", "poll")]
    methods += [(Recording, name) for name in ("start_backward", "move", "end")]
    originals = [getattr(*method) for method in methods]

    def timed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            start, result = time.perf_counter(), method(*args)
            spent["poll_ms" if name == "poll" else "follow_ms"] += 1000 * (time.perf_counter() - start)
            spent["polls"] += name == "poll"
            spent["followed"] += name == "end"
            return result

        return wrapper

    for (owner, name), method in zip(methods, originals, strict=True):
        setattr(owner, name, timed(name, method))
    try:
        yield spent
    finally:
        for (owner, name), method in zip(methods, originals, strict=True):
            setattr(owner, name, method)


def step_ms(job: Job, steps: int = 12) -> float:
    times = []
    for index in range(steps):
        start = time.perf_counter()
        job.step(index)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def accuracy(job: Job, steps: int) -> dict[str, Any]:
    gc.collect()  # Building the model leaves a full collection due, which would land anywhere.
    with stopwatch() as spent, tp.profile(job.net) as prof:
        for index in range(steps):
            job.step(index)
            prof.step()
    memory = prof.report.memory
    result = {**memory, **{name: round(value, 2) for name, value in spent.items()}}
    result["step_ms"] = round(usual_ms := step_ms(job), 2)
    result["pct_of_500_steps"] = round(100 * spent["follow_ms"] / (500 * usual_ms), 3)
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        for index in range(job.accumulation):
            job.step(index)
        result["allocator_peak"] = peak = torch.cuda.max_memory_allocated()
        result["error_pct"] = round(100 * (memory["peak_bytes"] / peak - 1), 3)
    rows = [row for row in prof.report.rows() if row["tree"] == "sampled" and row["phase"] == "train"]
    in_modules = sum(row["self_peak_bytes"] or 0 for row in rows if row["module"] is not None)
    return result | {
        "in_modules_pct": round(100 * in_modules / memory["peak_bytes"], 1),
        "text": str(prof.report),
    }


def later_steps(job: Job) -> dict[str, float]:
    """Unprofiled steps in a process that has never followed one, and after it has."""
    step_ms(job)
    before = step_ms(job, 60)
    with tp.profile(job.net) as prof:
        for index in range(3):
            job.step(index)
            prof.step()
    return {"before_ms": round(before, 3), "after_ms": round(step_ms(job, 60), 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=MODELS, default=MODELS if DEVICE == "cuda" else ["small"]
    )
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--reports", action="store_true", help="also print each report")
    options = parser.parse_args()
    if options.steps % 4:
        parser.error(f"--steps must be a multiple of 4, got {options.steps}")
    print(json.dumps({"later steps": later_steps(Job("small", "eager"))}), flush=True)
    for model in options.only:
        for variant in options.variants:
            result = accuracy(Job(model, variant), options.steps)
            text = result.pop("text")
            print(json.dumps({"model": model, "variant": variant, **result}), flush=True)
            if options.reports:
                print(text, flush=True)


if __name__ == "__main__":
    main()
