"""A report's text: what to look at first, then the trees."""

import textwrap
from collections.abc import Iterator

from .._analysis.analysis import analyse
from .._analysis.findings import Finding
from .._record.model import STEP_PHASES, Record, Spread, View
from . import tables
from .header import header_lines, remarks
from .lines import WIDTH, Line, number, plain, plural, printable, short_source, table, width

_TITLE_ROOM = 58


def report_lines(record: Record, view: View | None = None) -> list[Line]:
    return _joined(record, view or record.view, view or record.view)


def log_text(record: Record) -> str:
    """The text to append to a run's log. An earlier epoch's modules are there in full already."""
    view = record.view
    brief = View(view.depth, max(view.min_pct, View().min_pct), view.sort_by)
    return plain(_joined(record, view, view if record.latest is None else brief))


def _joined(record: Record, view: View, modules_view: View) -> list[Line]:
    if not record.trees:
        return [Line("treeprof  empty profile: nothing was recorded", "bold")]
    sections = filter(None, _sections(record, view, modules_view))
    return [line for section in sections for line in (Line(""), *section)][1:]


def _sections(record: Record, view: View, modules_view: View) -> Iterator[list[Line]]:
    analysis = analyse(record)
    yield header_lines(analysis)
    yield _findings(analysis.findings)
    if record.spread:
        yield spread_lines(record.spread)
    if steps := analysis.steps:
        yield tables.steps_table(analysis, steps, view)
    if sampled := analysis.sampled:
        yield tables.modules_table(record, sampled, modules_view)
    everything = view.min_pct == 0
    for tree in record.trees:
        share_pct = 100 * tree.total_ns / (record.wall_ns or 1)
        if tree.tree == "ops":
            yield tables.ops_table(tree, view)
            yield tables.top_ops_table(tree)
        elif tree.tree == "thread":
            yield tables.steps_table(analysis, tree, view)
        elif tree.phase == record.phase or not (everything or tree.phase in (*STEP_PHASES, "between")):
            continue
        elif tree.tree == "steps" and (everything or share_pct >= max(5, view.min_pct)):
            yield tables.steps_table(analysis, tree, view, room=6)
        elif tree.tree == "sampled" and everything:
            yield tables.modules_table(record, tree, view)
    yield [line for remark in remarks(analysis) for line in wrapped(remark, "dim")]


def wrapped(text: str, style: str = "") -> list[Line]:
    parts = textwrap.wrap(printable(text), WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return [Line(part, style) for part in parts]


def finding_title(finding: Finding, room: int = WIDTH) -> str:
    """The name, with as much of the class and source line as there is room for."""
    name, row = finding.cost.name, finding.cost.row
    source = row.source and short_source(row.source)
    about = list(filter(None, [None if row.kind == "callback" else row.class_name, source]))
    titles = (f"{name} ({', '.join(about[first:])})" for first in range(len(about)))
    return next((title for title in titles if width(title) <= room), name)


def _findings(findings: list[Finding]) -> list[Line]:
    if not findings:
        return []
    clock = "self CUDA time" if findings[0].clock == "cuda" else "self time"
    body = [
        (
            [f"{rank} {finding_title(f, _TITLE_ROOM)}", number(f.cost.ms), f"{f.pct:.0f}"],
            "yellow" * f.is_flagged,
        )
        for rank, f in enumerate(findings, 1)
    ]
    heading, *rows = table([f"Look here ({clock})", "ms/step", "%"], body, room=_TITLE_ROOM + 16)
    lines = [heading]
    for line, finding in zip(rows, findings, strict=True):
        evidence = list(finding.evidence)
        while len(evidence) > 1 and width(line.text) + 2 + len("; ".join(evidence)) > WIDTH:
            evidence.pop()
        lines.append(Line(f"{line.text}  {'; '.join(evidence)}".rstrip(), line.style))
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
