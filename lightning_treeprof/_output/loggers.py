"""A record as scalars and text for TensorBoard, and as scalars for any other logger."""

import re
from typing import Any

from .._analysis.costs import CPU, CUDA, costs_of, ranked
from .._analysis.metrics import gpu_busy, samples_per_s, step_parts
from .._record.model import STEP_PHASES, Record

_MODULES_AN_EPOCH = 5
_MODULE_TAGS = 12


class Scalars:
    """Keeps to the same few module tags for a whole run, so that the number of charts is bounded."""

    def __init__(self) -> None:
        self._module_tags: dict[tuple[str, str], str] = {}

    def of(self, record: Record) -> dict[str, float]:
        found: dict[str, float | None] = {"overhead_pct": record.overhead_pct}
        for phase in STEP_PHASES:
            if (steps := record.find(phase, "steps")) is not None:
                found[f"{phase}/step_ms"] = steps.step_ms
                found[f"{phase}/step_p95_ms"] = steps.percentiles["p95"] / 1e6
                found[f"{phase}/samples_per_s"] = samples_per_s(steps)
                # Under Lightning every callback is timed, so a step without any took no time in them.
                parts = {"callbacks": 0.0} if record.stage != "loop" else {}
                found.update({f"{phase}/{p}_ms": ms for p, ms in (parts | step_parts(record, phase)).items()})
        busy = gpu_busy(record) if record.latest is None else None
        found["gpu_busy_pct"] = None if busy is None else 100 * busy
        found["gpu_peak_mb"] = None if record.peak_bytes is None else record.peak_bytes / 1e6
        for cost in record.spread.costs if record.spread else ():
            if cost.name in ("step", "data", "comm"):
                for name in ("min", "median", "max"):
                    found[f"ranks/{cost.name}_{name}_ms"] = getattr(cost, f"{name}_ms")
        if record.spread and record.spread.straggler:
            found["ranks/straggler"] = record.spread.straggler.rank
        scalars = {f"treeprof/{name}": value for name, value in found.items() if value is not None}
        return scalars | self._modules(record)

    def _modules(self, record: Record) -> dict[str, float]:
        sampled = record.find(record.phase, "sampled")
        if sampled is None or record.phase == "warmup":
            return {}
        clock = CUDA if sampled.gpu_steps else CPU
        costliest = [cost for cost in ranked(costs_of(record, clock)) if cost.row.module is not None]
        tags = self._module_tags
        for cost in costliest[:_MODULES_AN_EPOCH]:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", cost.name)[-150:]
            tag = f"treeprof_modules/{name}_{'cuda_' if clock == CUDA else ''}ms"
            if len(tags) < _MODULE_TAGS and (clock, cost.name) not in tags:
                tags[clock, cost.name] = f"{tag}_{len(tags)}" if tag in tags.values() else tag
        return {tags[clock, cost.name]: cost.ms for cost in costliest if (clock, cost.name) in tags}


def send(logger: Any, scalars: dict[str, float], stage: str, text: str, step: int) -> None:
    is_own = isinstance(logger, OwnTensorBoard)
    is_tensorboard = is_own or any(cls.__name__ == "TensorBoardLogger" for cls in type(logger).__mro__)
    if is_own or (is_tensorboard and _logs_as_usual(logger)):
        _add_scalars(logger.experiment, scalars, step)
    else:
        logger.log_metrics(dict(scalars), step=step)
    if is_tensorboard:
        logger.experiment.add_text(f"treeprof/{stage}", _fenced(text), step)
    logger.save()


def _logs_as_usual(logger: Any) -> bool:
    is_lightnings = getattr(logger.log_metrics, "__module__", "").endswith("fabric.loggers.tensorboard")
    return is_lightnings and not getattr(logger, "_prefix", True)


def _add_scalars(writer: Any, scalars: dict[str, float], step: int) -> None:
    """As one event, since the writer opens its file anew for each; unless a tool listens to `add_scalar`."""
    add = writer.add_scalar
    is_torchs = getattr(add, "__module__", "") == "torch.utils.tensorboard.writer"
    if is_torchs and not hasattr(add, "__wrapped__") and writer.file_writer is not None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        writer.file_writer.add_summary(Summary(value=values), step)
    else:
        for tag, value in scalars.items():
            add(tag, value, step)


def _fenced(text: str) -> str:
    """TensorBoard renders Markdown; inside a longer fence than any in the text, all of it stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


class OwnTensorBoard:
    """What a plain loop has in place of a logger. It makes no file until there is something to write."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._writer: Any = None

    @property
    def experiment(self) -> Any:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(self._folder)
        return self._writer

    def save(self) -> None:
        self.experiment.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
