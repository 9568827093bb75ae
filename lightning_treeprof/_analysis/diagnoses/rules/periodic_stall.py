"""Every Nth step is slow."""

from collections.abc import Iterator

from ...._figures import plural
from ...metrics import Metrics
from ...stalls import stalls_of
from ..diagnosis import Diagnosis
from ..function_rows import place_of
from ..gains import gain_of, saved_ns
from ..wording import duration, short, users

_LEAST_NS = 100e6
# These have a cause of their own, or wait for something else.
_OTHERS_KINDS = ("gc", "logger", "comm", "sync", "transfer")


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    record = metrics.record
    for stall in stalls_of(record):
        if not (period := stall.period) or stall.excess_ns < _LEAST_NS or stall.is_expected:
            continue
        slow, tree = stall.slow, stall.tree
        if tree.rows[stall.at].kind in _OTHERS_KINDS or (slow.function or "").endswith("empty_cache"):
            continue
        place, row = place_of(tree, stall.at, slow.source), slow.row if stall.at else None
        yield Diagnosis(
            "periodic_stall",
            short(f"{str(period).capitalize()} stalls{_inside(slow.function or row)}", 70),
            f"{stall.steps:,} of {plural(tree.steps, f'{slow.phase} step')} each took "
            f"{duration(stall.each_ns)} more than usual{_inside(row)}.",
            "Do that work less often, or in the background.",
            place,
            gain_of(record, saved_ns(metrics, slow.phase, {place.path: tree.ms(stall.excess_ns)})),
            users(slow.source) or users(tree.rows[stall.at].source),
            ("python_code",) if place.path != tree.paths[stall.at] else (),
        )


def _inside(name: str | None) -> str:
    return f" in {short(name, 40)}" if name else ""
