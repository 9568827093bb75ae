"""One row has made the step slower since the run began."""

from collections.abc import Iterator

from ...._figures import number
from ...._record.model import Tree
from ...costs import CPU, row_name
from ...growth import Growth, growth_of
from ...metrics import Metrics
from ..computing import with_cold_caches
from ..diagnosis import Diagnosis, Place
from ..function_rows import functions_in
from ..gains import gain_of, saved_ns
from ..wording import short, users

_LEAST_MS = 100
# Such a row may hold other causes beside the one that grows.
_BROAD_KINDS = ("root", "hook", "region", "backward")


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    record, steps, growth = metrics.record, metrics.steps, growth_of(metrics.record)
    if not (growth and growth.path and steps):
        return
    # Epochs may be short, so what counts is all that it has cost so far.
    if growth.excess_ms * max(steps.steps, growth.steps / 2) < _LEAST_MS:
        return
    index = steps.paths.index(growth.path)
    # A loader's first batches were made ahead, and the others wait for something else.
    if steps.rows[index].kind in ("comm", "sync") or (steps.parts[index] == "data" and record.workers):
        return
    tree, at = _what_grew(metrics, steps, index, growth)
    row = tree.rows[at]
    name = row.name if row.kind == "function" else row_name(tree, at)
    saved = saved_ns(metrics, record.phase, {growth.path: growth.excess_ms})
    yield Diagnosis(
        "growing_step",
        f"Steps {'became' if growth.shift else 'keep getting'} slower, in {short(name, 38)}",
        f"A step went from {number(growth.was_ms)} to {number(growth.now_ms)} ms {growth.when}, and "
        f"{short(row_name(steps, index), 40)} from {number(growth.row_was_ms)} to "
        f"{number(growth.row_now_ms)}.",
        "Look for what changes there." if growth.shift else "Look for a list, cache or graph that grows.",
        Place.of(steps, index) if steps.rows[index].kind in ("callback", "logger") else Place.of(tree, at),
        gain_of(record, with_cold_caches(metrics, saved)),
        users(row.source) or users(steps.rows[index].source),
        ("python_code", "slow_module", "callback", "logger") if row.kind not in _BROAD_KINDS else (),
    )


def _what_grew(metrics: Metrics, steps: Tree, index: int, growth: Growth) -> tuple[Tree, int]:
    """A function or module that now takes more than its whole row once did; or else the row."""
    path, least_ms = steps.paths[index], max(growth.row_was_ms, growth.excess_ms / 2)
    # A function's time may be from before most of the growth. One that is larger may just be costly.
    for n in reversed(functions_in(steps, path)):
        ms = steps.ms(steps.cpu_ns[n])
        if ms > max(growth.row_was_ms, growth.excess_ms / 4) or 0.5 < ms / growth.excess_ms < 1.3:
            return steps, n
    for cost in metrics.costs(CPU).values():
        is_inside = cost.row.module and cost.tree.paths[cost.index][: len(path)] == path
        if is_inside and cost.sure_ms > least_ms and cost.tree.epoch == metrics.record.epoch:
            return cost.tree, cost.index
    return steps, index
