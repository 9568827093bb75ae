"""Lightning's `callbacks_factory` entry point. Every Trainer calls it, so it imports next to nothing."""

import contextlib
import os
from typing import Any

# Set by `treeprof run` and `treeprof nsys`, to the profiler's options as JSON.
VARIABLE = "TREEPROF_RUN"
# Set by `treeprof run`, to an empty folder that stays only while no process has made a Trainer.
WAITING = "TREEPROF_RUN_WAITING"


def callbacks() -> list[Any]:
    if waiting := os.environ.get(WAITING):
        with contextlib.suppress(OSError):
            os.rmdir(waiting)
    if not os.environ.get(VARIABLE) or os.environ.get("TREEPROF") == "0":
        return []
    import json

    from .._adapters.lightning.callback import InjectedCallback
    from .._faults import Faults
    from .._windows import Capture, Ops

    with Faults().guard(f"reading {VARIABLE}"):
        options = json.loads(os.environ[VARIABLE])
        for name, kind in (("capture", Capture), ("ops", Ops)):
            options[name] = [kind(**window) for window in options.get(name, ())]
        return [InjectedCallback(**options)]
    return []
