"""Follows a Trainer's loops through its actions, and tells the session where steps and epochs lie."""

from typing import Any

from ..._recording.nodes import Label
from ..._recording.session import Session
from .names import DATA_WAIT, LOADER_START, Role

_PHASES = {
    "train": "train",
    "sanity_check": "sanity",
    "validate": "val",
    "test": "test",
    "predict": "predict",
}
_LOOPS = {"sanity": "val", "val": "val", "test": "test", "predict": "predict"}
# Less is not worth a row: the loader had nothing to start.
_LOADER_START_NS = 1_000_000


class Loops:
    """Only actions at the top level count: a loop that the Tuner runs inside a hook is part of that hook."""

    def __init__(self, session: Session, trainer: Any) -> None:
        self.recorder = session.recorder
        self.depth = 0
        self.in_batch = False
        # Of the running batch, and of the last that ended.
        self.samples: int | None = None
        self._samples_done: int | None = None
        self.closed = False
        self._session = session
        self._timeline = session.timeline
        self._trainer = trainer
        self._has_windows = bool(session.schedule.windows)
        self._phase = "train"
        # Within the running loop over a loader.
        self._batches = 0
        self.has_fetched = False
        self._length: float = 0
        self._epoch_begun = False

    def first_fetch(self) -> Label:
        """Returns the row for the first fetch of a loop over a loader."""
        self.has_fetched = True
        if self._session.step is None and self._count_workers():
            # This fetch waits for the workers to start, and says nothing of the steady wait.
            self._name_the_gap()
            return LOADER_START
        self.next_step()
        return DATA_WAIT

    def loader_started(self) -> None:
        self._timeline.close(LOADER_START)

    def next_step(self) -> None:
        session = self._session
        if self.in_batch or not session.continue_streak(self._samples_done):
            follows = session.step is not None
            if follows:
                self._end_step()
            else:
                self._phase = _PHASES[self._trainer.state.stage.value]
                self._length = self._count_batches()
            first, last = not self._batches, self._batches + 1 == self._length
            session.begin_step(self._phase, first=first, last=last, follows=follows)
        self.in_batch = True

    def end_batch(self) -> None:
        self.in_batch, self._samples_done, self.samples = False, self.samples, None
        self._batches += 1
        if self._has_windows and self._session.schedule.stops_after(self._phase, self.recorder.stepped):
            self._trainer.should_stop = True

    def _end_step(self) -> None:
        # A step counts only if it got to the end of a batch: a fetch may find none, and a hook may fail.
        self._session.end_step(counted=not self.in_batch, samples=self._samples_done)
        self.in_batch = False

    def leave_steps(self) -> None:
        if self._session.step is not None:
            self._end_step()
            self._session.leave_steps()

    def before_outside(self, role: Role) -> None:
        self.leave_steps()
        if role is Role.AFTER_LOADER_START:
            if self._count_workers():
                self._name_the_gap()
            self._batches, self.has_fetched = 0, False
        elif role is Role.EPOCH_START and self._epoch_begun:
            self._epoch_begun = False
            self._session.close_epoch(complete=True)
        elif role is Role.TRAIN_LOOP:
            self._epoch_begun = True
            self._batches, self.has_fetched = 0, False
        if role in (Role.EPOCH_START, Role.TRAIN_LOOP):
            self._session.epoch = self._trainer.current_epoch

    def after_outside(self, role: Role, *, failed: bool) -> None:
        self.leave_steps()
        if role is Role.RUN_END and not failed:
            self.closed = True
            self._session.schedule.close()  # Before the Trainer moves the model off its device.
            self._session.close_epoch(complete=True)
        # Lightning starts loaders in gaps that have no action; this is where such a gap begins.
        self._timeline.advance(self._timeline.clock())

    def _name_the_gap(self) -> None:
        """Book the time since the last action, in which Lightning started the workers."""
        timeline = self._timeline
        now = timeline.clock()
        if now - timeline.last > _LOADER_START_NS:
            node = timeline.shape.child(timeline.top.node, LOADER_START)
            pauses, timeline.pauses = timeline.pauses, []
            timeline.push(LOADER_START, node, timeline.last)
            timeline.pauses += pauses
            timeline.pop(now)

    def _count_batches(self) -> float:
        trainer = self._trainer
        if self._phase == "train":
            self._batches = trainer.fit_loop.epoch_loop.batch_progress.current.ready
            steps_left = trainer.max_steps - trainer.global_step
            length: float = trainer.num_training_batches
            if trainer.max_steps < 0 or not trainer.lightning_module.automatic_optimization:
                return length
            return min(length, self._batches + steps_left * trainer.accumulate_grad_batches)
        name = "sanity_val" if self._phase == "sanity" else self._phase
        counts = getattr(trainer, f"num_{name}_batches")
        return float(sum(counts) if isinstance(counts, list) else counts)

    def _count_workers(self) -> int | None:
        trainer = self._trainer
        phase = _PHASES[trainer.state.stage.value]
        loaders = (
            trainer.train_dataloader if phase == "train" else getattr(trainer, f"{_LOOPS[phase]}_dataloaders")
        )
        found, counts = [loaders], []
        for item in found:
            if isinstance(workers := getattr(item, "num_workers", None), int):
                counts.append(workers)
            elif isinstance(item, dict):
                found += item.values()
            elif isinstance(item, list | tuple) and len(item) < 100 and len(found) < 1_000:
                found += item
        most = max(counts, default=None)
        if phase == "train" or trainer.state.fn != "fit":
            self._session.workers = most
        return most
