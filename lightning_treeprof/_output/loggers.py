"""Sends a record's scalars and text to TensorBoard, and its scalars to any other logger."""

import os
import re
import tempfile
from collections.abc import Callable
from typing import Any

from .._record import storage

# Takes the text, which is rendered in the writer's thread.
TextTask = Callable[[str], None]


def send(logger: Any, scalars: dict[str, float], stage: str, step: int) -> TextTask | None:
    """Call what only the training thread may call. Returns the rest, which TensorBoard lets any thread do."""
    if isinstance(logger, OwnTensorBoard):
        return lambda text: logger.write(scalars, stage, text, step)
    is_tensorboard = any(cls.__name__ == "TensorBoardLogger" for cls in type(logger).__mro__)
    if not (is_tensorboard and _logs_as_usual(logger)):
        logger.log_metrics(dict(scalars), step=step)
        logger.save()
        scalars = {}
    if not is_tensorboard:
        return None
    writer = logger.experiment
    return lambda text: _write(writer, scalars, stage, text, step)


def _logs_as_usual(logger: Any) -> bool:
    is_lightnings = getattr(logger.log_metrics, "__module__", "").endswith("fabric.loggers.tensorboard")
    return is_lightnings and not getattr(logger, "_prefix", True)


def _write(writer: Any, scalars: dict[str, float], stage: str, text: str, step: int) -> None:
    """Scalars go in one event, since the file is opened anew for each; unless a tool hears `add_scalar`."""
    add = writer.add_scalar
    is_torchs = getattr(add, "__module__", "") == "torch.utils.tensorboard.writer"
    if scalars and is_torchs and not hasattr(add, "__wrapped__") and writer.file_writer is not None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        writer.file_writer.add_summary(Summary(value=values), step)
    else:
        for tag, value in scalars.items():
            add(tag, value, step)
    writer.add_text(f"treeprof/{stage}", _fenced(text), step)
    writer.flush()


def _fenced(text: str) -> str:
    """TensorBoard renders Markdown; inside a longer fence than any in the text, all of it stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


class OwnTensorBoard:
    """What a plain loop has in place of a logger. It makes no file until there is something to write."""

    def __init__(self, folder: str) -> None:
        # Imported here, since a fork during an import in the writer's thread would leave it half done.
        from torch.utils.tensorboard import SummaryWriter

        self._open = SummaryWriter
        self._folder = folder
        self._writer: Any = None

    def write(self, scalars: dict[str, float], stage: str, text: str, step: int) -> None:
        if storage.is_local(self._folder):
            self._writer = self._writer or self._open(self._folder)
            _write(self._writer, scalars, stage, text, step)
            return
        # TensorBoard's writer appends, which a remote store may not do. So each report is a file of its own.
        with tempfile.TemporaryDirectory() as scratch:
            with self._open(scratch) as writer:
                _write(writer, scalars, stage, text, step)
            filesystem, folder = storage.locate(self._folder)
            for name in os.listdir(scratch):
                filesystem.put_file(os.path.join(scratch, name), f"{folder.rstrip('/')}/{name}")

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
