"""Python's garbage collector runs too much, or the GPU's cache is emptied again and again."""

from collections.abc import Iterator

from ...._figures import plural
from ...._record.model import STEP_PHASES, CallSite, Record, Tree
from ...metrics import Metrics
from ...stalls import stalls_of
from ..diagnosis import Diagnosis, Place
from ..gains import gain_of, gain_within, saved_ns
from ..wording import duration, users

_LEAST_NS = 100e6
# Any job has a full collection now and then. So those that nobody asked for must come to this many of one.
_LEAST_UNFORCED = 3.0
# The GPU stands idle while blocks are freed and allocated again. The call's own time does not tell that from
# its wait for the GPU, and the GPU's times have the same stalls in them. So it is taken to be this share of
# a step, if the call is that long.
_IDLE_SHARE = 0.11


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    yield from _collections(metrics)
    for site in metrics.record.call_sites:
        if site.function.endswith(".empty_cache"):
            yield from _emptying(metrics, site)


def _collections(metrics: Metrics) -> Iterator[Diagnosis]:
    record = metrics.record
    sites = {site.phase: site for site in record.call_sites if site.function == "gc.collect"}
    # What comes once, before the first step, is not worth changing.
    if "between" in sites and (sites["between"].epoch != record.epoch or not record.earlier):
        del sites["between"]
    pauses = [
        (tree, index)
        for tree in record.trees
        if tree.tree == "steps" and tree.phase in (*STEP_PHASES, "probed", *sites)
        for index, row in enumerate(tree.rows)
        if row.kind == "gc"
    ]
    if not pauses:
        return
    tree, index = max(pauses, key=lambda pause: (pause[0].phase != "probed") * pause[0].cpu_ns[pause[1]])
    ns, site = sum(tree.cpu_ns[index] for tree, index in pauses), sites.get(tree.phase)
    longest_ns = max(tree.rows[index].max_ns or 0 for tree, index in pauses)
    # In a later epoch, even one that was asked for is likely to come in the next too.
    recurs = site is not None and site.epoch == record.epoch and bool(record.earlier)
    if ns < max(_LEAST_NS, longest_ns * (0 if recurs else 1.5 if site else _LEAST_UNFORCED)):
        return
    saved = sum(_saved_ns(metrics, tree, index, tree.cpu_ns[index]) for tree, index in pauses)
    calls = sum(tree.rows[index].calls for tree, index in pauses)
    yield Diagnosis(
        "garbage_collection",
        "gc.collect() stops training" if site else "Python's garbage collector runs too often",
        f"{plural(calls, 'collection')} took {duration(ns)}, the longest {duration(longest_ns)}.",
        "Remove the call." if site else "Try gc.freeze() after set-up, and gc.set_threshold(100_000).",
        Place.of(tree, index),
        gain_of(record, saved),
        users(site.source) if site else None,
        ("growing_step",),
    )


def _emptying(metrics: Metrics, site: CallSite) -> Iterator[Diagnosis]:
    record, tree = metrics.record, metrics.record.find(site.phase, "steps")
    named = [n for n, row in enumerate(tree.rows) if row.name == site.row] if tree else []
    if not (tree and named):
        return
    index = max(named, key=tree.cpu_ns.__getitem__)
    calls = _calls(record, tree, index, site)
    if (ns := min(tree.cpu_ns[index], calls * site.ns)) < _LEAST_NS / min(4, calls or 1):
        return
    idle_ns = min(1.1 * ns, _IDLE_SHARE * calls * tree.total_ns / tree.steps)
    saved = max(idle_ns, _saved_ns(metrics, tree, index, ns))
    yield Diagnosis(
        "garbage_collection",
        "empty_cache() makes the GPU allocate its memory again",
        f"It took {duration(ns / calls)} a call, waiting for the GPU and freeing what is needed next.",
        "Remove the call: the cache is reused without it.",
        Place.of(tree, index),
        gain_within(record, saved, saved / 2, 2 * saved),
        users(site.source),
        ("gpu_sync", "callback"),
    )


def _calls(record: Record, tree: Tree, index: int, site: CallSite) -> int:
    """Only some of its calls were seen, and it may have been a call of an earlier epoch."""
    stalls = (stall for stall in stalls_of(record) if stall.tree is tree and stall.at == index)
    every = tree.steps if tree.phase != "between" or site.epoch == record.epoch else 0
    return next((stall.steps for stall in stalls if stall.period), every)


def _saved_ns(metrics: Metrics, tree: Tree, index: int, ns: float) -> float:
    # A GPU's queue is too short to hide a long pause.
    if tree.phase == "between" or (tree.rows[index].kind == "gc" and (tree.rows[index].max_ns or 0) > 50e6):
        return ns
    return saved_ns(metrics, tree.phase, {tree.paths[index]: tree.ms(ns)})
