"""The text of `treeprof diff`."""

from .._analysis.compare import Comparison
from .._figures import number, plural
from .lines import Line, table


def signed(value: float) -> str:
    return ("+" if value > 0 else "") + number(value)


def step_line(comparison: Comparison) -> Line:
    step, before, after = comparison.step, comparison.before, comparison.after
    return Line(
        f"step {number(step.before_ms)} -> {number(step.after_ms)} ms ({step.ms / before.step_ms:+.1%}; "
        f"noise {number(step.noise_ms)} ms; {before.steps:,} and {plural(after.steps, 'step')})",
        "bold",
    )


def comparison_lines(comparison: Comparison, limit: int) -> list[Line]:
    body = []
    for row in comparison.notable_rows[:limit]:
        cells = [row.name, number(row.before_ms), number(row.after_ms), signed(row.ms)]
        cells += [f"{100 * row.ms / comparison.before.step_ms:+.1f}", "within noise" * row.is_noise]
        body.append((cells, "dim" if row.is_noise else "red" if row.ms > 0 else "green"))
    clock = "Self CUDA time" if comparison.clock == "cuda" else "Self time"
    lines = table([f"{clock}, ms/step", "before", "after", "change", "% of step", ""], body)
    return [step_line(comparison), Line("" if lines else "No row changed."), *lines]
