"""Where an unheld GPU would have run out of work, from a held step's host and GPU times."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._events.call_tree import Node
from .sync_sites import Site


class Stretch(NamedTuple):
    """A row's host time, the GPU work that it queued, and whether and where it then synchronized."""

    node: Node
    host_ns: int
    gpu_ns: int
    syncs: bool = False
    site: Site | None = None


def explain_idle(stretches: Sequence[Stretch]) -> tuple[dict[Node, int], int]:
    """The GPU's idle time by the row that the host was in, and how much of it synchronizing causes."""
    idle = _replay(stretches)
    if not any(stretch.syncs for stretch in stretches):
        return idle, 0
    # Without synchronizations, the GPU idles only for as long as the host's work exceeds its own.
    unavoidable = max(0, sum(stretch.host_ns - stretch.gpu_ns for stretch in stretches))
    return idle, max(0, sum(idle.values()) - unavoidable)


def _replay(stretches: Sequence[Stretch]) -> dict[Node, int]:
    """Play the step twice, so that the second time starts with the backlog of a step before it."""
    backlog = 0
    idle: dict[Node, int] = {}
    for counts in (False, True):
        for node, host_ns, gpu_ns, syncs, _ in stretches:
            backlog += gpu_ns - host_ns
            if backlog < 0 and counts:
                idle[node] = idle.get(node, 0) - backlog
            if backlog < 0 or syncs:
                backlog = 0
    return idle
