"""Remarks on steps that were slow or became slower, and on a machine that was busy."""

from collections.abc import Iterator

from .._analysis.analysis import Analysis
from .._analysis.growth import growth_of
from .._analysis.stalls import Stall, stalls_of
from .._figures import number
from .._record.model import SlowStep, file_and_line

_MOST_LINES = 3
_LEAST_NS = 50e6
# Of the epoch, for steps with a period; and of a slow step, for the row that is blamed.
_LEAST_EPOCH_SHARE, _LEAST_STEP_SHARE = 0.01, 0.1


def step_remarks(analysis: Analysis) -> Iterator[str]:
    record, diagnosed = analysis.record, {diagnosis.cause for diagnosis in analysis.diagnoses}
    yield from list(_slow_steps(analysis))[:_MOST_LINES]
    growth = None if "growing_step" in diagnosed else growth_of(record)
    if growth and (growth.path or not record.is_contended):
        where = f"most of it in {growth.path[-1]}" if growth.path else "in no one row"
        yield f"Steps went from {number(growth.was_ms)} to {number(growth.now_ms)} ms {growth.when}, {where}."
    if record.is_contended and "cpu_contention" not in diagnosed:
        yield f"The machine was busy: training waited for a core for {record.contention:.0%} of the epoch."


def _slow_steps(analysis: Analysis) -> Iterator[str]:
    record = analysis.record
    stalls = {(stall.slow.phase, stall.slow.row): stall for stall in stalls_of(record)}
    # A host that runs ahead of the GPU waits for it all at once, wherever it next synchronizes.
    doubt = ", perhaps waiting for the GPU" if analysis.is_gpu_bound else ""
    told: set[tuple[str, int]] = set()
    for stall in stalls.values():
        slow = stall.slow
        least_ns = max(_LEAST_NS, _LEAST_EPOCH_SHARE * record.wall_ns)
        if stall.period and not stall.is_expected and stall.excess_ns >= least_ns:
            told |= {(slow.phase, step.step) for step in record.slow_steps if stall.period.has(step.step)}
            yield (
                f"Slow steps: {stall.period}, {stall.steps:,} of {stall.tree.steps:,} in {slow.phase}; "
                f"{slow.row} took {number(stall.each_ns / 1e6)} ms more than usual{_running(stall)}{doubt}."
            )
    for step in analysis.remarks.slow_steps:
        if (step.phase, step.step) in told:
            continue
        found = stalls.get((step.phase, step.row))
        count = ""
        if found and not found.period and found.steps > _MOST_LINES:
            told |= {(other.phase, other.step) for other in record.slow_steps if other.row == step.row}
            count = f" It was slow on {found.steps:,} steps, with no period."
        took = f"{step.phase} step {step.step} took {number(step.ns / 1e6)} ms"
        yield f"Slow step: {took}{_blame(step, found)}{doubt}.{count}"


def _blame(step: SlowStep, stall: Stall | None) -> str:
    """Older records held a step against a mean that slower steps had raised, and so may blame any row."""
    if step.excess_ns < _LEAST_STEP_SHARE * step.ns:
        return ""
    return f"; {step.row} took {number(step.excess_ns / 1e6)} ms more than usual{_running(stall)}"


def _running(stall: Stall | None) -> str:
    source = stall and stall.slow.source
    return f", in {stall.slow.function} ({file_and_line(source)})" if stall and source else ""
