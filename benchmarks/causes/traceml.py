"""What TraceML says is wrong with a job, at its defaults."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning as L

_SESSION = "case"
_AGGREGATOR = f"""
import sys
from traceml_ai.runtime import lifecycle, settings
options = settings.TraceMLSettings(
    logs_dir=sys.argv[1],
    session_id={_SESSION!r},
    expected_world_size=int(sys.argv[2]),
    aggregator=settings.AggregatorTransportSettings(port=0),
)
handle = lifecycle.start_aggregator(options)
print(handle.endpoint.port, flush=True)
sys.stdin.readline()
handle.stop(30)
"""


@contextmanager
def watching(folder: Path, ranks: int) -> Iterator[L.Callback]:
    """Its callback, which sends to an aggregator in a second process, as under `traceml run`."""
    from traceml_ai.integrations import lightning
    from traceml_ai.runtime import lifecycle

    class Callback(lightning.TraceMLCallback):
        """Starts in each rank's own process, since the ranks are forked."""

        def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
            os.environ.update(RANK=str(trainer.global_rank), WORLD_SIZE=str(trainer.world_size))
            lightning.init()
            super().setup(trainer, pl_module, stage)

        def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
            super().teardown(trainer, pl_module, stage)
            lifecycle.get_active_runtime_handle().stop()

    command = [sys.executable, "-c", _AGGREGATOR, str(folder), str(ranks)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as aggregator:
        port = next(line.strip() for line in aggregator.stdout if line.strip().isdigit())
        os.environ.update(
            TRACEML_AGGREGATOR_PORT=port, TRACEML_LOGS_DIR=str(folder), TRACEML_SESSION_ID=_SESSION
        )
        yield Callback()
        # Workers that outlive the fit hold the pipe open, so a line ends the wait and not its closing.
        (folder / "summary.txt").write_text(aggregator.communicate("\n")[0])


def verdict(folder: Path) -> dict[str, Any]:
    """Its main diagnosis, and the kinds of all that it lists."""
    summary = json.loads((folder / _SESSION / "final_summary.json").read_text())
    sections = (section for section in summary.values() if isinstance(section, dict))
    kinds = [issue["kind"] for section in sections for issue in section.get("issues", ())]
    main = summary["primary_diagnosis"]
    return {name: main[name] for name in ("kind", "summary", "action")} | {"all": kinds}
