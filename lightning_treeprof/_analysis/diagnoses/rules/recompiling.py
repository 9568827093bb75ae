"""Dynamo compiles the same code again after warm-up."""

from collections import Counter
from collections.abc import Iterator

from ...._figures import plural
from ...._record.model import STEP_PHASES, Compilation, Record
from ...metrics import Metrics
from ..chores import LEAST_NS, SYMPTOMS
from ..diagnosis import Diagnosis, Place
from ..gains import gain_of
from ..wording import duration, short, users

# By a phrase of Dynamo's reason.
_FIXES = {
    "size mismatch": "Pad batches to a fixed shape, or compile with dynamic=True.",
    "stride mismatch": "Give that input one layout, as .contiguous() does.",
    ".size()": "Pad batches to a fixed shape.",
    "len(": "Keep that length fixed.",
    " == ": "Keep that value fixed, or pass it as a tensor.",
}


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    record = metrics.record
    found = [one for one in record.compilations if one.again and not _is_expected(one)]
    ns, steps = sum(one.ns for one in found), Counter[str]()
    for one in found:
        steps[one.phase] += one.steps
    # A first epoch meets a smaller last batch once in each phase, after which Dynamo makes its size dynamic.
    least_steps = 2 if not record.epoch or record.find("warmup", "steps") else 1
    if not found or ns < LEAST_NS or max(steps.values()) < least_steps:
        return
    worst = max((one for one in found if one.reason), key=lambda one: one.ns, default=found[0])
    reason = worst.reason or ""
    because = f"; Dynamo's reason: {short(reason, 80).rstrip('.')}" if reason else ""
    unknown = "Keep shapes and arguments fixed; TORCH_LOGS=recompiles lists what changes."
    if (place := _place(record, worst.phase)) is not None:
        yield Diagnosis(
            "recompiling",
            f"torch.compile recompiled on {plural(steps.total(), 'step')} after warm-up",
            f"That took {duration(ns)}{because}.",
            next((fix for phrase, fix in _FIXES.items() if phrase in reason), unknown),
            place,
            gain_of(record, ns),
            users(worst.source) or _compiled_module(record),
            SYMPTOMS,
        )


def _is_expected(compilation: Compilation) -> bool:
    """Evaluation needs graphs of its own, which its first step makes."""
    return compilation.phase not in STEP_PHASES or compilation.step == 0


def _place(record: Record, phase: str) -> Place | None:
    for tree in filter(None, (record.find(name, "steps") for name in (phase, "probed"))):
        for index, row in enumerate(tree.rows):
            if row.kind == "compile":
                return Place.of(tree, index)
    return None


def _compiled_module(record: Record) -> str | None:
    rows = record.module_tree.rows if record.module_tree else ()
    return next((row.source for row in rows if row.compiled and users(row.source)), None)
