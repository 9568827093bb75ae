"""Kernel time per module from torch's own profiler, worked out with none of treeprof's code."""

from collections import Counter
from typing import Any

import lightning as L
from torch.profiler import profile, record_function, supported_activities

from . import workloads

_SCOPE = "module "


class Window(L.Callback):
    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        self.profile = profile(activities=supported_activities())

    def on_train_batch_end(self, trainer: L.Trainer, job: workloads.Job, *_: Any) -> None:
        if trainer.global_step in (self.start, self.stop):
            workloads.now(job)
            self.profile.start() if trainer.global_step == self.start else self.profile.stop()


def reference(job: workloads.Job, steps: int = 4) -> tuple[float, dict[tuple[str, str], float], Counter]:
    """Kernel ms a step: in all, and by module and direction, children included; and the kernels' counts."""
    scopes, handles = [], []
    for name, module in job.net.named_modules(prefix="net"):
        handles += [
            module.register_forward_pre_hook(
                lambda *_, n=name: scopes.append(record_function(_SCOPE + n).__enter__())
            ),
            module.register_forward_hook(lambda *_: scopes.pop().__exit__(None, None, None)),
        ]
    window = Window(3, 3 + steps)
    workloads.fit(job, 4 + steps, callbacks=[window])
    for handle in handles:
        handle.remove()

    events = sorted(
        (event for event in window.profile.events() if event.device_type.name == "CPU"),
        key=lambda event: event.time_range.start,
    )
    makers: dict[int, list[str]] = {}
    times: Counter = Counter()
    counts: Counter = Counter()
    total, last_owners = 0.0, []
    for event in events:
        chain = [event]
        while chain[-1].cpu_parent is not None:
            chain.append(chain[-1].cpu_parent)
        node = next((e for e in chain if e.name.startswith("autograd::engine::evaluate_function")), None)
        if node is None:
            owners, direction = (
                [e.name.removeprefix(_SCOPE) for e in chain if e.name.startswith(_SCOPE)],
                "forward",
            )
            if event.sequence_nr >= 0:
                makers[event.sequence_nr] = owners
        else:
            # Accumulating a gradient has no forward operator, and goes with the node before it.
            last_owners = makers.get(node.sequence_nr, []) if node.sequence_nr >= 0 else last_owners
            owners, direction = last_owners, "backward"
        kernels = [kernel for kernel in event.kernels if kernel.name != event.name]
        ms = sum(kernel.duration for kernel in kernels) / 1000 / steps
        total += ms
        for owner in owners:
            times[owner, direction] += ms
            counts[owner, direction] += len(kernels) / steps
    return total, dict(times), counts
