"""The text of `treeprof diff`."""

from .._analysis.compare import Change, Comparison
from .lines import Line, number, plural, table

_LEAST_SHARE = 0.002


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
    step_ms = comparison.before.step_ms
    shown = [change for change in comparison.rows[:limit] if abs(change.ms) >= _LEAST_SHARE * step_ms]
    if not shown:
        return [step_line(comparison), Line("No row changed.")]
    clock = "Self CUDA time" if comparison.clock == "cuda" else "Self time"
    heading = [f"{clock}, ms/step", "before", "after", "change", "% of step", ""]
    return [step_line(comparison), Line(""), *table(heading, [_cells(change, step_ms) for change in shown])]


def _cells(change: Change, step_ms: float) -> tuple[list[str], str]:
    is_noise = abs(change.ms) <= change.noise_ms
    figures = [
        number(change.before_ms),
        number(change.after_ms),
        signed(change.ms),
        f"{100 * change.ms / step_ms:+.1f}",
    ]
    return [
        change.name,
        *figures,
        "within noise" * is_noise,
    ], "dim" if is_noise else "red" if change.ms > 0 else "green"
