"""The sentences above and below a report's tables."""

from collections.abc import Iterator

from .._analysis.gpu_waits import HOST, LAUNCHES, LOADER, gpu_waits
from .._analysis.history import STEP
from .._analysis.metrics import is_gpu_bound, samples_per_s
from .._analysis.rows import ms
from .._record.model import PHASES, Record
from .lines import WIDTH, Line, number, plural, printable, quantity, shorten

_CAUSES = {LOADER: "the loader", LAUNCHES: "the host launching small kernels", HOST: "host code"}


def title(record: Record) -> str:
    state = "" if record.complete else " (incomplete)"
    return printable(
        f"{record.stage}, epoch {record.epoch}{state}, rank {record.rank} of {record.world_size}"
    )


def header_lines(record: Record) -> list[Line]:
    overhead = "" if record.overhead_pct is None else f"     overhead {record.overhead_pct:.2f}%"
    seconds = {tree.phase: tree.total_ns / 1e9 for tree in record.trees if tree.tree == "steps"}
    parts = " + ".join(f"{phase} {number(seconds[phase])}" for phase in PHASES if phase in seconds)
    first, wall = f"treeprof  {title(record)}", f"{number(record.wall_ns / 1e9)} s = {parts}"
    if len(first + wall + overhead) + 5 <= WIDTH:
        lines = [Line(f"{first}     {wall}{overhead}", "bold")]
    else:
        lines = [Line(first + overhead, "bold"), Line(wall)]
    return lines + [
        Line(shorten(printable(text), WIDTH)) for text in (*_step_line(record), *gpu_lines(record))
    ]


def _step_line(record: Record) -> Iterator[str]:
    steps = record.find(record.phase, "steps")
    if steps is None:
        return
    about = [f"p95 {number(ms(p95))}"] if steps.steps > 1 and (p95 := steps.percentiles.get("p95")) else []
    about += [f"epoch {then.epoch}: {number(then.ms)}" for then in record.earlier if then.name == STEP]
    parts = [f"step {number(steps.step_ms)} ms" + (f" ({'; '.join(about)})" if about else "")]
    if rate := samples_per_s(steps):
        parts.append(f"{rate:,.0f} samples/s" if rate >= 10 else f"{rate:.2g} samples/s")
    if record.peak_bytes:
        parts.append(f"peak GPU memory {quantity(record.peak_bytes)}")
    yield "     ".join(parts)


def gpu_lines(record: Record) -> Iterator[str]:
    waits = gpu_waits(record)
    if waits is None:
        return
    yield f"GPU {100 * waits.busy:.0f}% busy ({number(waits.busy_ms)} ms a step, {record.device})"
    for wait in waits.waits[:2] if waits.busy <= 0.95 else ():
        start = f"  idle about {number(wait.ms)} ms for {_CAUSES[wait.cause]}, most in "
        yield start + shorten(wait.row, WIDTH - len(start))
    if waits.sync_rows and waits.sync_ms >= 0.03 * waits.busy_ms / (waits.busy or 1):
        more = f" and {len(waits.sync_rows) - 1} more" if len(waits.sync_rows) > 1 else ""
        where = waits.sync_rows[0] + more
        yield f"  about {number(waits.sync_ms)} ms of the idle time is due to synchronizing in {where}"


def remarks(record: Record) -> Iterator[str]:
    # A host that runs ahead of the GPU waits for it all at once, wherever it next synchronizes.
    doubt = ", perhaps waiting for the GPU" if is_gpu_bound(record) else ""
    for slow in record.slow_steps[:3]:
        yield (
            f"Slow step: {slow.phase} step {slow.step} took {number(slow.ns / 1e6)} ms; "
            f"{slow.row} took {number(slow.excess_ns / 1e6)} ms more than usual{doubt}."
        )
    rows = [row for tree in record.trees if tree.tree == "steps" for row in tree.rows]
    pauses = [row for row in rows if row.kind == "gc"]
    total, longest = sum(row.self_ns for row in pauses), max((row.max_ns or 0 for row in pauses), default=0)
    if longest >= 10e6 or total > 0.01 * record.wall_ns:
        yield (
            f"Garbage collection: {plural(sum(row.calls for row in pauses), 'pause')}, "
            f"{number(total / 1e6)} ms in all, the longest {number(longest / 1e6)} ms."
        )
    if compiling := sum(row.self_ns for row in rows if row.kind == "compile"):
        yield f"Compiling took {number(compiling / 1e9)} s, which is in no module's time."
    late = [c for c in record.compilations if c.again or (c.phase == "train" and c.step)]
    for compilation in late[:5]:
        verb = "Recompiled" if compilation.again else "Compiled"
        yield f"{verb} at {compilation.phase} step {compilation.step}, in {number(compilation.ns / 1e9)} s."
    yield from record.notes
