"""One call of `fit`, `validate`, `test` or `predict`."""

import os
from collections import UserDict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..._annotate.regions import region
from ..._faults import Faults
from ..._options import Options
from ..._output.publisher import Publisher
from ..._record.model import MAIN_PHASE, Record
from ..._recording.catalog import Catalog
from ..._recording.nodes import Label
from ..._recording.patches import Wait
from ..._recording.ranks import find_ranks
from ..._recording.session import Session
from .actions import Unmarked, make_action
from .bases import Callback
from .loops import Loops
from .names import interpret

_WAIT = Label("wait for ranks", "comm")


class Run:
    def __init__(
        self, options: Options, trainer: Any, stage: str, log_dir: str | None, faults: Faults
    ) -> None:
        self.actions: dict[str, AbstractContextManager[Any]] = {}
        self.folder = options.dirpath or os.path.join(log_dir or trainer.default_root_dir, "treeprof")
        self.final: Record | None = None
        self._trainer = trainer
        self._stage = stage
        self.faults = faults
        ranks = find_ranks(stage, faults, trainer.global_rank, trainer.world_size)
        self.rank = ranks.rank
        self._publisher = Publisher(
            stage, ranks, self.folder, options.filename, faults,
            loggers=lambda: trainer.loggers, step_axis=self._step_axis,
        )  # fmt: skip
        catalog = Catalog(trainer.lightning_module, show_root=False)
        self.session = Session(
            options, stage, ranks, self._publisher, faults, catalog, lambda: trainer.strategy.root_device
        )
        self.session.epoch = trainer.current_epoch if stage == "fit" else 0
        self.loops = Loops(self.session, trainer)
        self._watcher = _Watcher(self)
        # First, so that it hears of an exception even if another callback fails on hearing of it.
        trainer.callbacks = [self._watcher, *trainer.callbacks]
        self.session.start(list(_waits(trainer)) if ranks.world_size > 1 else ())

    def action(self, name: str) -> AbstractContextManager[Any]:
        made: AbstractContextManager[Any] = Unmarked(name)
        if not self.session.running:
            return made
        try:
            meaning = interpret(name, self._trainer, self._stage)
            if meaning.label is not None and meaning.label.kind == "region":
                return region(meaning.label.name)  # The user's own: any name, from any thread.
            made = make_action(name, meaning, self.loops)
        except Exception as error:
            self.session.abort(error)
        self.actions[name] = made
        return made

    def _step_axis(self) -> int:
        """The step at which `self.log` put this epoch's metrics."""
        epoch_loop = self._trainer.fit_loop.epoch_loop
        stepped: int = getattr(epoch_loop, "_batches_that_stepped", self._trainer.global_step)
        return max(0, stepped - 1) if self._stage == "fit" else stepped

    @property
    def is_over(self) -> bool:
        return self._watcher.run is None

    def finish(self, *, complete: bool) -> None:
        if self.is_over:
            return
        self._watcher.run = None
        self._trainer.callbacks = [c for c in self._trainer.callbacks if c is not self._watcher]
        self.actions.clear()
        session = self.session
        with self.faults.guard("ending the profile"):
            try:
                if not self.loops.closed:
                    self.loops.leave_steps()
                    session.close_epoch(complete=complete)
            finally:
                session.stop()
            if complete:
                session.warn_unreached(
                    ["train", "val"] if self._stage == "fit" else [MAIN_PHASE[self._stage]]
                )
            self.final = self._publisher.finish(wait=complete)


class _Watcher(Callback):
    """Hears what a profiler does not: batches, exceptions, and the end before the loggers close."""

    state_key = "_Watcher"  # Lightning reads it for every hook, and the base class's is a property.

    def __init__(self, run: Run | None) -> None:
        self.run = run

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watcher, (None,)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        if (run := self.run) is not None:
            try:
                run.loops.samples = _batch_size(batch)
            except Exception as error:
                run.faults.report("counting samples", error)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start  # type: ignore[assignment]

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self.run is not None:
            self.run.finish(complete=False)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self.run is not None:
            self.run.finish(complete=True)


# Lightning makes no action for a hook that is not callable, which spares five on every step.
for _hook in ("zero_grad", "backward", "optimizer_step"):
    setattr(_Watcher, f"on_before_{_hook}", None)
for _hook in ("on_after_backward", "on_train_batch_end"):
    setattr(_Watcher, _hook, None)


def _batch_size(batch: Any) -> int | None:
    """The length of the batch's first tensor."""
    for _ in range(4):
        if type(batch) in (list, tuple) and batch and isinstance(batch[0], torch.Tensor):
            batch = batch[0]
        if isinstance(batch, torch.Tensor):
            return None if batch.is_nested or not (shape := batch.shape) else shape[0]
        values = getattr(batch, "data", batch) if isinstance(batch, UserDict) else batch
        members = list(values.values()) if isinstance(values, dict) else values
        if not isinstance(members, list | tuple) or not members:
            return None
        batch = next((member for member in members[:8] if isinstance(member, torch.Tensor)), members[0])
    return None


def _waits(trainer: Any) -> Iterator[Wait]:
    """Where a rank waits for slower ones. Unnamed, the wait would count against the waiting rank."""
    yield type(trainer.fit_loop.epoch_loop), "_broadcast_sigterm_tensor", _WAIT
    for method in ("barrier", "broadcast", "reduce", "all_gather"):
        yield type(trainer.strategy), method, _WAIT
