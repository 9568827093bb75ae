"""One rank holds the others up."""

from collections.abc import Iterator

from ...._figures import number
from ...costs import CUDA
from ...metrics import Metrics
from ..chores import LEAST_NS, SYMPTOMS, chores
from ..diagnosis import Diagnosis, Place
from ..gains import gain_of
from ..wording import short, users

_LEAST_STEPS = 5


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    record, steps = metrics.record, metrics.steps
    if not (slow := record.spread and record.spread.straggler) or not steps or steps.steps < _LEAST_STEPS:
        return
    saved_ms = min(steps.step_ms, slow.ms - slow.others_ms if slow.saved_ms is None else slow.saved_ms)
    apart = filter(None, (record.find(phase, "steps") for phase in ("warmup", "probed")))
    ns = saved_ms * 1e6 * (steps.steps + sum(tree.steps for tree in apart))
    # All ranks run the same code, so this one most likely has the row too.
    cost = next((cost for cost in metrics.costs(slow.clock).values() if cost.name.endswith(slow.row)), None)
    place = Place.of(cost.tree, cost.index) if cost else Place.of(steps)
    is_own = slow.rank == record.rank and cost is not None
    # Only rank 0 logs and saves, and those causes have fixes of their own.
    duties = (*chores(record, "logger"), *chores(record, "checkpoint")) if is_own else ()
    if ns < LEAST_NS or any(duty.place.contains(place) for duty in duties):
        return
    clock = " of GPU time" if slow.clock == CUDA else ""
    function = f", most of it in {short(slow.function, 40)}" if slow.function else ""
    yield Diagnosis(
        "straggler",
        f"Rank {slow.rank} holds the others up in {short(slow.row, 38)}",
        f"It takes {number(slow.ms)} ms{clock} a step there{function}, against {number(slow.others_ms)}.",
        "Even out the ranks' data, or check that rank's disk."
        if cost and cost.is_loader
        else "Remove or share out its extra work; if it has none, check its machine.",
        place,
        gain_of(record, ns),
        users(slow.source) or users(cost.row.source if cost else None),
        (*SYMPTOMS, "callback", "data_loading", "slow_module") if is_own and len(place.path) > 1 else (),
    )
