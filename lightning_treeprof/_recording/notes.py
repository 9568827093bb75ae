"""What a report must say about how it was measured."""

from collections.abc import Iterator

from .._options import Options
from .._record.model import STEP_PHASES, Record
from . import torch_private
from .nodes import MAX_NAMED_ROWS


def about(record: Record, options: Options, *, forced: int, overflowed: bool) -> Iterator[str]:
    overhead = record.overhead_pct
    if overhead is not None and overhead > 100 * options.max_overhead:
        reason = _why_over(options, forced)
        yield f"Overhead is above max_overhead ({100 * options.max_overhead:g}%): {reason}."
    if overflowed:
        yield f"Rows past the cap ({MAX_NAMED_ROWS:,} for annotations) are summed in [overflow]."
    if options.nvtx and record.device:
        yield "GPU time is not sampled while nvtx=True, so that the trace shows only the job."
    if not torch_private.can_attribute_backward():
        yield "This torch does not let backward time be traced to modules."
    for tree in record.trees:
        if (
            tree.tree == "sampled"
            and tree.phase == record.phase
            and any(row.compiled and row.kind == "hook" for row in tree.rows)
        ):
            yield f"The {tree.phase} step is compiled as a whole; only an ops window shows inside it."
        if tree.tree != "sampled" or tree.phase not in STEP_PHASES or not tree.gpu_steps:
            continue
        if not tree.host_steps:
            yield f"Module CPU times ({tree.phase}) are from steps that held the GPU, and may read high."
        # A loader's wait is never held through, and seldom has GPU work.
        rows = zip(tree.rows, tree.self_cuda_ns, strict=True)
        if absent := [row.module or row.name for row, ns in rows if ns is None and row.kind != "data"]:
            names = ", ".join(absent[:3]) + (f" and {len(absent) - 3} more" if len(absent) > 3 else "")
            yield f"GPU time is absent for {names}: it could not be told from waiting. More steps can help."


def _why_over(options: Options, forced: int) -> str:
    if options.nvtx or options.windows:
        return "NVTX and windows see every module of their steps"
    if options.every_n_steps:
        return f"every_n_steps={options.every_n_steps} fixes the rate"
    if forced:
        return f"the floor on samples forced {forced}"
    return "steps or epochs this short cannot pay for their own timing and writing"
