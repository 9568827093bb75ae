"""Lightning's `callbacks_factory` entry point. Every Trainer calls it, so it imports next to nothing."""

import os
from typing import Any

# Set by `treeprof run` and `treeprof nsys`, to the profiler's options as JSON.
VARIABLE = "TREEPROF_RUN"


def callbacks() -> list[Any]:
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
