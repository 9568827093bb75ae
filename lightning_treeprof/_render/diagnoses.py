"""The part of a text report that says what to fix."""

from rich.cells import cell_len

from .._analysis.diagnoses.diagnosis import Diagnosis
from .._record.model import file_and_line
from .lines import WIDTH, Line, printable, shorten, table, wrapped

NOTHING_TO_FIX = "Nothing to fix stands out."

# A range wider than this is shown in place of its figure.
_SHARP_POINTS = 15
# Advice is given once. Past this rank, a diagnosis that would repeat some is only named.
_EXPLAINED = 4


def diagnosis_title(one: Diagnosis, max_width: int = 10 * WIDTH) -> str:
    """The source is never what is cut."""
    where = f" ({shorten(printable(file_and_line(one.source)), max_width // 2)})" if one.source else ""
    return shorten(printable(one.title), max_width - cell_len(where)) + where


def saving(one: Diagnosis) -> str:
    if (gain := one.gain) is None:
        return ""
    is_sharp = gain.high_pct - gain.low_pct <= max(_SHARP_POINTS, gain.pct / 3)
    return f"{gain.pct:.0f}%" if is_sharp else f"{gain.low_pct:.0f}-{gain.high_pct:.0f}%"


def diagnosis_lines(diagnoses: list[Diagnosis]) -> list[Line]:
    if not diagnoses:
        return [Line(NOTHING_TO_FIX, "green")]
    width = WIDTH - 4 - max(len("saves"), *(len(saving(one)) for one in diagnoses))
    body = [
        ([f"{rank} {diagnosis_title(one, width)}", saving(one)], "yellow")
        for rank, one in enumerate(diagnoses, 1)
    ]
    overlap = sum(one.gain.pct for one in diagnoses if one.gain) > 100
    name = "What to fix" + " (each gain is for that fix alone)" * overlap
    # The gains stand at the right edge, clear of the sentences.
    heading, *titles = table([name.ljust(width + 2), "saves"], body)
    lines = [heading]
    said: set[str] = set()
    for rank, (title, one) in enumerate(zip(titles, diagnoses, strict=True)):
        lines.append(title)
        if one.fix not in said:
            together = wrapped(f"  {one.evidence} {one.fix}")
            apart = [*wrapped(f"  {one.evidence}"), *wrapped(f"  {one.fix}")]
            lines += apart if len(apart) == len(together) else together
        elif rank < _EXPLAINED:
            lines += wrapped(f"  {one.evidence}")
        said.add(one.fix)
    return lines
