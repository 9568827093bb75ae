"""`TreeProfiler`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..._faults import Faults
from ..._options import TEN_MINUTES, AnyPath, make_options
from ..._output import terminal
from ..._record.model import Record
from ..._recording.switchboard import switched_off
from ..._recording.torch_private import never_compiled
from ..._render.lines import Line, plain
from ..._render.text import report_lines
from ..._windows import Capture, Ops
from .bases import Profiler
from .run import Run


class TreeProfiler(Profiler):
    """Reports, every epoch, where the time went: `Trainer(profiler=TreeProfiler())`.

    Args:
        dirpath: The folder for reports, local or an fsspec URL. By default `<log_dir>/treeprof`.
        filename: A name to add to the files': "x" gives `fit-x-rank0.txt`.
        max_overhead: The share of training time that profiling may cost; it sets the sampling rate.
        every_n_steps: Or a fixed sampling period; 1 samples every step.
        warmup_steps: How many of a run's first training steps are reported apart.
        report_every: Also write the epoch so far this often. An integer counts batches.
        nvtx: Emit an NVTX range for every step, hook, annotation and module.
        capture: Windows of steps for Nsight to capture.
        ops: Windows of steps in which to record operators.
        depth: The deepest level shown in text reports. Stored reports have every row.
        min_pct: The smallest share of a step, from 0 to 100, shown in text reports.
        sort_by: The order of siblings in text reports: total, self, calls, min, max, mean or first.
    """

    _run: Run | None = None
    _summary: tuple[Record, str] | None = None

    def __init__(
        self,
        dirpath: AnyPath | None = None,
        filename: str | None = None,
        *,
        max_overhead: float = 0.01,
        every_n_steps: int | None = None,
        warmup_steps: int = 2,
        report_every: timedelta | int | None = TEN_MINUTES,
        nvtx: bool = False,
        capture: Capture | Sequence[Capture] | None = None,
        ops: Ops | Sequence[Ops] | None = None,
        depth: int | None = None,
        min_pct: float = 1.0,
        sort_by: str = "total",
    ) -> None:
        super().__init__(dirpath, filename)  # type: ignore[arg-type]
        self._options = make_options(
            dirpath, filename, max_overhead=max_overhead, every_n_steps=every_n_steps,
            warmup_steps=warmup_steps, report_every=report_every, nvtx=nvtx, capture=capture, ops=ops,
            depth=depth, min_pct=min_pct, sort_by=sort_by,
        )  # fmt: skip

    def __getstate__(self) -> dict[str, Any]:
        dropped = ("_run", "_summary", "_lightning_module")
        return {name: value for name, value in vars(self).items() if name not in dropped}

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        self.teardown(stage)
        self._stage, self._local_rank, self._summary = stage, local_rank, None
        module = vars(self).pop("_lightning_module", None)
        if module is None or switched_off():
            return
        faults = Faults()
        with faults.guard("starting to profile"):
            self._run = Run(self._options, module.trainer, getattr(stage, "value", stage), log_dir, faults)

    @never_compiled
    def profile(self, action_name: str) -> AbstractContextManager[Any]:  # type: ignore[override]
        if is_dynamo_compiling() or (run := self._run) is None:
            return nullcontext(action_name)
        return run.actions.get(action_name) or run.action(action_name)

    def start(self, action_name: str) -> None:
        self.profile(action_name).__enter__()

    def stop(self, action_name: str) -> None:
        self.profile(action_name).__exit__(None, None, None)

    def summary(self) -> str:
        """The text of the run's last epoch, or of the epoch so far."""
        return plain(self._summary_lines())

    def _summary_lines(self) -> list[Line]:
        summary, run = self._summary, self._run
        if run is not None:
            record = run.session.so_far() if run.session.running else run.final
            summary = (record, run.folder) if record else None
        if summary is None:
            return []
        return [*report_lines(summary[0]), Line(""), Line(f"Reports: {summary[1]}", "dim")]

    def describe(self) -> None:
        """Print the summary on rank 0. In mid-run it prints the epoch so far, and profiling goes on."""
        run = self._run
        with Faults().guard("printing the summary"):
            if run is None or run.rank == 0:
                terminal.show(self._summary_lines())
        if run is not None and run.is_over:
            self.teardown(self._stage)

    def teardown(self, stage: str | None) -> None:
        if (run := self._run) is not None:
            run.finish(complete=False)
            self._run, self._summary = None, (run.final, run.folder) if run.final else None

    def __del__(self) -> None:
        """The base class tears down here; a run still going belongs to its Trainer."""
