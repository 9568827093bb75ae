"""A record as scalars and text for TensorBoard, and as scalars for any other logger."""

import re
from typing import Any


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
