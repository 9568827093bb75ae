"""Several Trainers on one model that take turns of a few steps, so that a machine's drift hits all alike."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import lightning as L

from lightning_treeprof._record import session
from lightning_treeprof._record.switchboard import board

from . import workloads

TURN = 20


class Lane(L.Callback):
    """One Trainer's thread, with a clock that stands still while it is another's turn."""

    def __init__(self, job: workloads.Job) -> None:
        self.job = job.twin()
        self.job.clock = lambda: self.ns() / 1e9
        self.go, self.back = threading.Semaphore(0), threading.Semaphore(0)
        self.done = self.stop = False
        self._parked_ns = self._steps = 0

    def ns(self) -> int:
        return time.perf_counter_ns() - self._parked_ns

    def run(self, steps: int, epochs: int, arguments: dict[str, Any]) -> workloads.Fit:
        self.go.acquire()
        try:
            workloads.fit(self.job, 10)  # Handles and plans of CUDA libraries belong to a thread.
            return workloads.fit(self.job, steps, epochs, arguments.get("profiler"), [self])
        finally:
            self.done = True
            self.back.release()

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self._steps += 1
        # Stopping in a sampled step would make the other lanes pay for it.
        if self._steps >= TURN and not board.watching:
            self._steps = 0
            workloads.now(self.job)
            start = time.perf_counter_ns()
            self.back.release()
            self.go.acquire()
            self._parked_ns += time.perf_counter_ns() - start
            trainer.should_stop = self.stop

    def take_turn(self) -> None:
        self.go.release()
        self.back.acquire()


def race(
    job: workloads.Job,
    steps: int,
    epochs: int,
    arguments: Callable[[], dict[str, Any]],
    turns: int,
    seconds: float,
) -> tuple[workloads.Fit, list[workloads.Fit]]:
    """The profiled fit, and two plain ones, of which one had a turn after every `turns` of its own."""
    profiled, *plain = lanes = [Lane(job) for _ in range(3)]
    deadline = time.monotonic() + seconds
    session.perf_counter_ns = profiled.ns
    with ThreadPoolExecutor(len(lanes)) as pool:
        fits = [pool.submit(profiled.run, steps, epochs, arguments())]
        fits += [pool.submit(lane.run, steps, epochs + 1, {}) for lane in plain]
        for lane in itertools.cycle([plain[0], *[profiled] * turns, plain[1], *[profiled] * turns]):
            if any(each.done for each in lanes) or (
                time.monotonic() > deadline and len(plain[1].job.starts) > TURN
            ):
                break
            lane.take_turn()
        for lane in lanes:
            lane.stop = True
            while not lane.done:
                lane.take_turn()
        first, *rest = (fit.result() for fit in fits)
    return first, rest
