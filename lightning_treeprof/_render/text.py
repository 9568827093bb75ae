"""A report's text: what to look at first, then the trees."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rich.cells import cell_len

from .._analysis.analysis import Analysis, analyse
from .._analysis.findings import Finding
from .._figures import number, plural
from .._record.model import STEP_PHASES, Record, Spread, View, file_and_line
from . import tables
from .diagnoses import diagnosis_lines
from .header import header_lines, remark_lines
from .lines import WIDTH, Line, joined, plain, printable, shorten, table, wrapped
from .workers import worker_tables

_TITLE_WIDTH, _LEAST_TITLE_WIDTH = 58, 40
_SCREEN_LINES = 44


class _Sizes(NamedTuple):
    """The most rows in each table, at the default view."""

    steps: int
    other_phase: int
    workers: tuple[int, ...]


_ROOMY, _TIGHT = _Sizes(12, 6, (9, 6)), _Sizes(9, 4, (8,))
# The modules get the room that is left. With few sizes, an earlier epoch's table need not be made again.
_MODULE_SIZES = (16, 13, 10, 7)


def report_lines(record: Record, view: View | None = None) -> list[Line]:
    return _lines(analyse(record), view or record.view, view or record.view)


def log_text(record: Record) -> str:
    """The text to append to a run's log. An earlier epoch's modules are there in full already."""
    view = record.view
    brief = View(view.depth, max(view.min_pct, View().min_pct), view.sort_by)
    return plain(_lines(analyse(record), view, view if record.latest is None else brief))


def _lines(analysis: Analysis, view: View, modules_view: View) -> list[Line]:
    if not (record := analysis.record).trees:
        return [Line("treeprof  empty profile: nothing was recorded", "bold")]
    # Whoever asks for operators wants more than a screen.
    most = math.inf if any(tree.tree == "ops" for tree in record.trees) else _SCREEN_LINES
    remarks = remark_lines(analysis)
    for sizes in (_ROOMY, _TIGHT):
        above, below = list(_summary(analysis, view, sizes)), list(_elsewhere(analysis, view, sizes))
        room = most - len(joined([*above, *below, remarks])) - 2
        if room >= _MODULE_SIZES[-2]:
            break
    if sampled := analysis.sampled:
        size = next((size for size in _MODULE_SIZES if size <= room), _MODULE_SIZES[-1])
        above.append(tables.modules_table(record, sampled, modules_view, max_lines=size))
    return joined([*above, *below, remarks])


def _summary(analysis: Analysis, view: View, sizes: _Sizes) -> Iterator[list[Line]]:
    yield header_lines(analysis)
    yield diagnosis_lines(analysis.diagnoses)
    yield _findings(analysis.findings)
    if spread := analysis.record.spread:
        yield spread_lines(spread)
    if steps := analysis.steps:
        yield tables.steps_table(analysis, steps, view, sizes.steps)


def _elsewhere(analysis: Analysis, view: View, sizes: _Sizes) -> Iterator[list[Line]]:
    """Workers, operators, threads and the other phases."""
    record, everything = analysis.record, view.min_pct == 0
    yield from worker_tables(record, view, sizes.workers)
    for tree in record.trees:
        share_pct = 100 * tree.total_ns / (record.wall_ns or 1)
        if tree.tree == "ops":
            yield tables.ops_table(tree, view)
            yield tables.top_ops_table(tree)
        elif tree.tree == "thread":
            yield tables.steps_table(analysis, tree, view, sizes.steps)
        elif tree.phase == record.phase or not (everything or tree.phase in (*STEP_PHASES, "between")):
            continue
        elif tree.tree == "steps" and (everything or share_pct >= max(5, view.min_pct)):
            yield tables.steps_table(analysis, tree, view, sizes.other_phase)
        elif tree.tree == "sampled" and everything:
            yield tables.modules_table(record, tree, view)


def finding_title(finding: Finding, max_width: int = WIDTH) -> str:
    """The name, with as much of the class and source line as there is room for."""
    name, row = finding.cost.name, finding.cost.row
    source = row.source and file_and_line(row.source)
    about = list(filter(None, [None if row.kind in ("callback", "logger") else row.class_name, source]))
    titles = (f"{name} ({', '.join(about[first:])})" for first in range(len(about)))
    return next((title for title in titles if cell_len(title) <= max_width), name)


def _findings(findings: list[Finding]) -> list[Line]:
    if not findings:
        return []
    clock = "self CUDA time" if findings[0].clock == "cuda" else "self time"
    # Titles give up their classes and sources before the evidence gives up a function's name.
    room = WIDTH - 20 - max(cell_len("; ".join(finding.evidence)) for finding in findings)
    width = min(_TITLE_WIDTH, max(_LEAST_TITLE_WIDTH, room))
    body = []
    for rank, finding in enumerate(findings, 1):
        name = f"{rank} {finding_title(finding, width)}"
        body.append(([name, number(finding.cost.ms), f"{finding.pct:.0f}"], "yellow" * finding.is_flagged))
    heading, *rows = table([f"Look here ({clock})", "ms/step", "%"], body, _TITLE_WIDTH + 16)
    lines = [heading]
    for line, finding in zip(rows, findings, strict=True):
        evidence = list(finding.evidence)
        while len(evidence) > 1 and cell_len(line.text) + 2 + len("; ".join(evidence)) > WIDTH:
            evidence.pop()
        shown = shorten(printable("; ".join(evidence)), WIDTH - 2 - cell_len(line.text))
        lines.append(Line(f"{line.text}  {shown}".rstrip(), line.style))
    return lines


def spread_lines(spread: Spread) -> list[Line]:
    body = []
    for cost in spread.costs:
        figures = map(number, (cost.min_ms, cost.median_ms, cost.max_ms))
        body.append(([cost.name.replace("comm", "waiting for ranks"), *figures, str(cost.max_rank)], ""))
    heading = [f"Over {plural(spread.ranks, 'rank')}, ms/step", "min", "median", "max", "rank of max"]
    lines = table(heading, body)
    if slow := spread.straggler:
        clock = " of GPU time" if slow.clock == "cuda" else ""
        lines += wrapped(
            f"Straggler: rank {slow.rank}, in {slow.row}: {number(slow.ms)} ms{clock} a step, "
            f"against {number(slow.others_ms)} on the others.",
            "yellow",
        )
    if missing := spread.missing:
        more = f" and {len(missing) - 20:,} more" if len(missing) > 20 else ""
        lines += wrapped(f"Missing: rank {', '.join(map(str, missing[:20]))}{more}.", "yellow")
    return lines
