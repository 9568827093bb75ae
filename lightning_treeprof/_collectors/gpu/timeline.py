"""Shortens a held step to a timeline that is small enough to store with every epoch."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from ..._events.call_tree import Node
from ..._record.model import Segment
from .idle import Stretch
from .sync_sites import name_site

# Neighbours are joined until they hold this share of the step's host and GPU time.
_SHARE = 1 / 48


def timeline_of(stretches: Sequence[Stretch], nodes: Sequence[Node]) -> tuple[Segment, ...]:
    """`nodes` are the rows of its tree."""
    places = {node: place for place, node in enumerate(nodes)}
    most_ns = _SHARE * sum(stretch.host_ns + stretch.gpu_ns for stretch in stretches)
    segments = []
    for run in _runs(stretches, most_ns):
        syncs = [stretch for stretch in run if stretch.syncs]
        first = syncs[0] if syncs else max(run, key=lambda stretch: stretch.host_ns)
        node = first.node
        while node not in places and node.parent is not None:
            node = node.parent
        host_ns, gpu_ns = sum(s.host_ns for s in run), sum(s.gpu_ns for s in run)
        segments.append(Segment(places.get(node, 0), host_ns, gpu_ns, len(syncs), *name_site(first.site)))
    return tuple(segments)


def _runs(stretches: Sequence[Stretch], most_ns: float) -> Iterator[list[Stretch]]:
    """A run stays within one row of an ordinary step, and is all recomputation or has none."""
    for _, group in groupby(stretches, lambda stretch: (stretch.node.unsampled, stretch.node.recomputing)):
        run: list[Stretch] = []
        ns = 0
        # Whether the queue was empty as the run began. Only then can it go on past a synchronization.
        was_drained = False
        for stretch in group:
            own_ns = stretch.host_ns + stretch.gpu_ns
            if run and (ns + own_ns > most_ns or (run[-1].syncs and not (was_drained and stretch.syncs))):
                yield run
                was_drained, run, ns = run[-1].syncs, [], 0
            run.append(stretch)
            ns += own_ns
        yield run
