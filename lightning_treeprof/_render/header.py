"""The sentences above and below a report's tables."""

from collections.abc import Iterator

from .._analysis.analysis import Analysis
from .._analysis.gpu_waits import HOST, LAUNCHES, LOADER
from .._analysis.limits import flops_per_s, mfu_pct, tokens_per_s
from .._analysis.metrics import samples_per_s
from .._record.model import PHASES, WHOLE_STEP, Record, file_and_line
from .lines import WIDTH, Line, number, plural, printable, quantity, shorten, wrapped
from .memory import memory_lines

_CAUSES = {LOADER: "the loader", LAUNCHES: "the host launching small kernels", HOST: "host code"}


def title(record: Record) -> str:
    state = "" if record.complete else " (incomplete)"
    return printable(
        f"{record.stage}, epoch {record.epoch}{state}, rank {record.rank} of {record.world_size}"
    )


def header_lines(analysis: Analysis) -> list[Line]:
    record = analysis.record
    overhead = "" if record.overhead_pct is None else f"     overhead {record.overhead_pct:.2f}%"
    seconds = {tree.phase: tree.total_ns / 1e9 for tree in record.trees if tree.tree == "steps"}
    parts = " + ".join(f"{phase} {number(seconds[phase])}" for phase in PHASES if phase in seconds)
    first, wall = f"treeprof  {title(record)}", f"{number(record.wall_ns / 1e9)} s = {parts}"
    if len(first + wall + overhead) + 5 <= WIDTH:
        lines = [Line(f"{first}     {wall}{overhead}", "bold")]
    else:
        lines = [Line(first + overhead, "bold"), Line(wall)]
    more = (*_step_line(analysis), *_work_line(record), *_gpu_lines(analysis))
    return lines + [Line(shorten(printable(text), WIDTH)) for text in more] + memory_lines(record)


def _step_line(analysis: Analysis) -> Iterator[str]:
    record, steps = analysis.record, analysis.steps
    if steps is None:
        return
    about = [f"p95 {number(p95 / 1e6)}"] if steps.steps > 1 and (p95 := steps.percentiles.get("p95")) else []
    about += [f"epoch {then.epoch}: {number(then.ms)}" for then in record.earlier if then.key == WHOLE_STEP]
    parts = [f"step {number(steps.step_ms)} ms" + (f" ({'; '.join(about)})" if about else "")]
    if rate := samples_per_s(steps):
        parts.append(f"{rate:,.0f} samples/s" if rate >= 10 else f"{rate:.2g} samples/s")
    if rate := tokens_per_s(record, steps):
        parts.append(f"{rate:,.0f} tokens/s")
    if record.peak_bytes:
        parts.append(f"peak GPU memory {quantity(record.peak_bytes)}")
    yield "     ".join(parts)


def _work_line(record: Record) -> Iterator[str]:
    if not (work := record.work) or not (rate := flops_per_s(record)):
        return
    parts = [f"{quantity(sum(work.flops.values()), 'FLOPs')} a step, {quantity(rate, 'FLOP/s')}"]
    if (mfu := mfu_pct(record)) is not None:
        type, peak = next(iter(work.peak_flops_per_s.items()))
        parts.insert(
            0,
            f"MFU {mfu:.{0 if mfu >= 10 else 1 if mfu >= 1 else 2}f}% of {quantity(peak, 'FLOP/s')} ({type})",
        )
    if work.recomputed_flops:
        parts.append(f"{quantity(work.recomputed_flops, 'FLOPs')} more recomputed")
    yield "     ".join(parts)


def _gpu_lines(analysis: Analysis) -> Iterator[str]:
    if (waits := analysis.gpu_waits) is None or (busy := analysis.gpu_busy) is None:
        return
    yield f"GPU {100 * busy:.0f}% busy ({number(analysis.gpu_ms)} ms a step, {analysis.record.device})"
    for wait in waits.waits:
        start = f"  idle about {number(wait.ms)} ms for {_CAUSES[wait.cause]}, most in "
        yield start + shorten(wait.row, WIDTH - len(start))
    if waits.sync_rows:
        more = f" and {len(waits.sync_rows) - 1} more" if len(waits.sync_rows) > 1 else ""
        where = waits.sync_rows[0] + more
        yield f"  about {number(waits.sync_ms)} ms of the idle time is due to synchronizing in {where}"


def remark_lines(analysis: Analysis) -> list[Line]:
    return [line for remark in remarks(analysis) for line in wrapped(remark, "dim")]


def remarks(analysis: Analysis) -> Iterator[str]:
    found = analysis.remarks
    # A host that runs ahead of the GPU waits for it all at once, wherever it next synchronizes.
    doubt = ", perhaps waiting for the GPU" if analysis.is_gpu_bound else ""
    running = {
        (row.phase, row.row): f", in {row.function} ({file_and_line(row.source)})"
        for row in analysis.record.slow_rows
        if row.source
    }
    for slow in found.slow_steps:
        yield (
            f"Slow step: {slow.phase} step {slow.step} took {number(slow.ns / 1e6)} ms; "
            f"{slow.row} took {number(slow.excess_ns / 1e6)} ms more than usual"
            f"{running.pop((slow.phase, slow.row), '')}{doubt}."
        )
    if pauses := found.garbage_collection:
        yield (
            f"Garbage collection: {plural(pauses.calls, 'pause')}, "
            f"{number(pauses.ns / 1e6)} ms in all, the longest {number(pauses.longest_ns / 1e6)} ms."
        )
    if found.compile_ns:
        yield f"Compiling took {number(found.compile_ns / 1e9)} s, which is in no module's time."
    for compilation in found.late_compilations:
        verb = "Recompiled" if compilation.again else "Compiled"
        yield f"{verb} at {compilation.phase} step {compilation.step}, in {number(compilation.ns / 1e9)} s."
    yield from analysis.record.notes
