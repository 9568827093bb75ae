"""Runs tasks side by side, each in a process of its own and on cores of its own."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple


class Task(NamedTuple):
    name: str
    call: Callable[[], Any]
    cores: int = 1
    on_gpu: bool = False  # There is one GPU, so these take turns.


def core_list(text: str) -> list[int]:
    """As `taskset -c` reads it: 0-3,8."""
    spans = ([int(end) for end in span.split("-")] for span in text.split(","))
    return [core for ends in spans for core in range(ends[0], ends[-1] + 1)]


def _work(task: Task, cores: list[int], pipe: Connection) -> None:
    if cores:
        os.sched_setaffinity(0, cores)
    try:
        pipe.send(task.call())
    except Exception:
        pipe.send({"error": traceback.format_exc()})


def results(tasks: Iterable[Task], cores: list[int] | None) -> Iterator[tuple[str, Any]]:
    """As they finish. Without `cores`, they run one at a time, on any core."""
    context = multiprocessing.get_context("fork")
    waiting = sorted(tasks, key=lambda task: (not task.on_gpu, -task.cores)) if cores else list(tasks)
    free = list(cores or ())
    running: dict[Any, tuple[Task, list[int], Any]] = {}
    while waiting or running:
        for task in list(waiting):
            gpu_is_taken = task.on_gpu and any(other.on_gpu for other, _, _ in running.values())
            if running and (task.cores > len(free) or gpu_is_taken):
                continue
            waiting.remove(task)
            mine, free = free[: task.cores], free[task.cores :]
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(task, mine, writer))
            process.start()
            writer.close()
            running[reader] = task, mine, process
        for reader in wait(list(running)):
            task, mine, process = running.pop(reader)
            try:
                result = reader.recv()
            except EOFError:
                result = {"error": "its process died"}
            process.join()
            free += mine
            yield task.name, result
