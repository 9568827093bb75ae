"""FLOPs against torch's own counter, the peak rates against the GPU, and what counting costs."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import lightning_treeprof as tp

from . import workloads

CASES = ("peaks", "small-gpu", "efficientnet", "resnet50", "gpt2", "gpt2-compiled")


def measure(name: str) -> dict[str, Any]:
    return _peaks() if name == "peaks" else _job(name)


def _profile(model: nn.Module, step: Callable[[], object], steps: int) -> Any:
    with tp.profile(model) as prof:
        for _ in range(steps):
            step()
            prof.step()
    return prof.report


def _sampled(report: Any) -> list[dict[str, Any]]:
    return [row for row in report.rows() if (row["phase"], row["tree"]) == ("train", "sampled")]


def _step_ms(step: Callable[[], object], steps: int) -> float:
    times = []
    for _ in range(steps):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def _stepper(job: workloads.Job, *, update: bool = True) -> Callable[[], None]:
    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = job.loss(job.net, job.batch)
        loss.backward()
        if update:
            job.optimizer.step()
        job.optimizer.zero_grad()

    return step


def _counted_step_ms(model: nn.Module, step: Callable[[], object]) -> tuple[float, float]:
    """The second step of a run, with the profiler's work before and after it; and starting that run."""
    start = time.perf_counter()
    with tp.profile(model) as prof:
        start_ms = 1000 * (time.perf_counter() - start)
        step()
        return _step_ms(lambda: (prof.step(), step(), prof.step()), 1), start_ms


def _job(name: str) -> dict[str, Any]:
    with FlopCounterMode(display=False) as counter:
        _stepper(workloads.make(name.removesuffix("-compiled")), update=False)()
    step = _stepper(job := workloads.make(name))
    _step_ms(step, 5)
    before_ms = _step_ms(step, 30)
    counted_ms, start_ms = _counted_step_ms(job.net, step)
    after_ms = _step_ms(step, 30)
    report = _profile(job.net, step, 40)
    root, *rows = _sampled(report)
    timed = [row for row in rows if row["self_limit_ms"] and row["self_cuda_ms"]]
    over = [row for row in timed if row["self_limit_ms"] > 1.05 * row["self_cuda_ms"]]
    return {
        "flops": root["flops"],
        "flops_error_pct": 100 * (root["flops"] / counter.get_total_flops() - 1),
        "mfu_pct": report.mfu_pct,
        "limit_pct": root["limit_pct"],
        # A limit that a row beats is no limit.
        "rows": len(timed),
        "rows_faster_than_limit": len(over),
        "step_ms": before_ms,
        "counted_step_ms": counted_ms,
        "later_step_ms": after_ms,
        "start_ms": start_ms,
        "details": {
            "text": str(report),
            "faster": [(r["path"], r["self_limit_ms"], r["self_cuda_ms"]) for r in over],
        },
    }


class _Kernel(nn.Module):
    def __init__(self, run: Callable[[], Tensor]) -> None:
        super().__init__()
        self.forward = run


def _peaks() -> dict[str, Any]:
    """The share of its limit that a large product of each type reaches, and a large copy."""

    def product(dtype: torch.dtype, precision: str = "ieee") -> _Kernel:
        x = torch.randn(8192, 8192, device="cuda", dtype=dtype)

        def run() -> Tensor:
            torch.backends.cuda.matmul.fp32_precision = precision
            return x @ x

        return _Kernel(run)

    kernels = nn.ModuleDict(
        {f"{d}_product"[6:]: product(d) for d in (torch.bfloat16, torch.float32, torch.float64)}
    )
    kernels["tf32_product"] = product(torch.float32, "tf32")
    kernels["copying"] = _Kernel(torch.randn(2**29, device="cuda").clone)
    kernels.anchor = nn.Parameter(torch.zeros(1, device="cuda"))
    report = _profile(kernels, lambda: [kernel() for kernel in kernels.values()], 12)
    shares = {
        r["module"]: 100 * r["limit_ms"] / r["cuda_ms"]
        for r in _sampled(report)
        if r["calls"] and r["module"]
    }
    return {"device": torch.cuda.get_device_name(), "limit_pct": shares}
