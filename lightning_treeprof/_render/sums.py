"""The part of a text report that says where the time goes."""

import re

from rich.cells import cell_len

from .._analysis.analysis import Analysis
from .._analysis.costs import CUDA
from .._analysis.sums import Sum
from .._figures import number
from .._record.model import file_and_line
from .lines import WIDTH, Line, printable, shorten, table

_TITLE_WIDTH, _LEAST_TITLE_WIDTH, _FIGURES_WIDTH = 56, 30, 14
_SOURCE = re.compile(r" \([^()]*:\d+\)$")


def sums_heading(analysis: Analysis) -> str:
    heading = "Where the time goes" + " on the GPU" * (analysis.clock == CUDA)
    earlier = {one.largest.tree.epoch for one in analysis.sums} - {analysis.record.epoch}
    return heading + "".join(f" (sampled in epoch {epoch})" for epoch in earlier)


def sum_title(one: Sum, max_width: int = WIDTH) -> str:
    """With as much of the class and source line as there is room for."""
    source = one.largest.row.source if one.finding else None
    about = list(filter(None, [one.class_name, source and file_and_line(source)]))
    titles = (f"{one.title} ({', '.join(about[first:])})" for first in range(len(about)))
    return next((title for title in titles if cell_len(title) <= max_width), one.title)


def sum_evidence(one: Sum) -> list[str]:
    """The most telling first. The heading has the epoch."""
    evidence = (
        [text for text in one.finding.evidence if not text.startswith("in epoch ")] if one.finding else []
    )
    return evidence + ([] if one.limit_pct is None else [f"{one.limit_pct:.0f}% of its limit"])


def sum_lines(analysis: Analysis, most: int) -> list[Line]:
    """Rows past `most` are left out, unless they are unusual."""
    sums = [one for rank, one in enumerate(analysis.sums) if rank < most or one.is_flagged]
    if not sums:
        return []
    notes = [sum_evidence(one) for one in sums]
    # Titles give up their classes and sources before the evidence gives up a function's name.
    room = WIDTH - _FIGURES_WIDTH - 2 - max(cell_len("; ".join(evidence[:2])) for evidence in notes)
    width = min(
        _TITLE_WIDTH,
        max(room, len(sums_heading(analysis)), _LEAST_TITLE_WIDTH, *(cell_len(one.title) for one in sums)),
    )
    body = [
        ([sum_title(one, width), number(one.ms), f"{one.pct:.0f}"], "yellow" * one.is_flagged) for one in sums
    ]
    heading, *rows = table([sums_heading(analysis), "ms/step", "%"], body, width + _FIGURES_WIDTH)
    for index, (line, evidence) in enumerate(zip(rows, notes, strict=True)):
        note = _fitted(evidence, WIDTH - 2 - cell_len(line.text))
        rows[index] = Line(f"{line.text}  {note}".rstrip(), line.style)
    return [heading, *rows]


def _fitted(evidence: list[str], room: int) -> str:
    """Source lines go first, and then the last of the evidence."""
    evidence = list(map(printable, evidence))
    if cell_len("; ".join(evidence)) > room:
        evidence = [_SOURCE.sub("", text) for text in evidence]
    while len(evidence) > 1 and cell_len("; ".join(evidence)) > room:
        evidence.pop()
    return shorten("; ".join(evidence), room)
