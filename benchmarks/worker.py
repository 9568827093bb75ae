"""What a measurement's own process runs."""

import contextlib
import importlib
import io
import os
from typing import Any


def call(suite: str, arguments: tuple[Any, ...]) -> Any:
    os.environ["TREEPROF_STRICT"] = "1"
    with contextlib.redirect_stdout(io.StringIO()):
        return importlib.import_module(f"benchmarks.{suite}").measure(*arguments)
