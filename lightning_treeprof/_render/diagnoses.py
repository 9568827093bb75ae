"""The part of a text report that says what to fix."""

from .._analysis.diagnoses.diagnosis import Diagnosis
from .._record.model import file_and_line
from .lines import Line, table, wrapped

NOTHING_TO_FIX = "Nothing to fix stands out."


def diagnosis_lines(diagnoses: list[Diagnosis]) -> list[Line]:
    if not diagnoses:
        return [Line(NOTHING_TO_FIX, "green")]
    body = []
    for rank, one in enumerate(diagnoses, 1):
        where = f" ({file_and_line(one.source)})" if one.source else ""
        body.append(([f"{rank} {one.title}{where}", f"{one.gain.pct:.0f}%" if one.gain else ""], "yellow"))
    heading, *titles = table(["What to fix", "saves"], body)
    lines = [heading]
    for title, one in zip(titles, diagnoses, strict=True):
        lines += [title, *wrapped(f"  {one.evidence} {one.fix}")]
    return lines
