"""Where an unheld GPU would have run out of work, from a held step's host and GPU times."""

from collections.abc import Sequence

from ..._events.call_tree import Node

# A row, its host time, the GPU work that it queued, and whether it then synchronized.
Segment = tuple[Node, int, int, bool]


def explain_idle(segments: Sequence[Segment]) -> tuple[dict[Node, int], int]:
    """The GPU's idle time by the row that the host was in, and how much of it synchronizing causes."""
    idle = _replay(segments)
    if not any(segment[3] for segment in segments):
        return idle, 0
    # Without synchronizations, the GPU idles only for as long as the host's work exceeds its own.
    unavoidable = max(0, sum(host_ns - gpu_ns for _, host_ns, gpu_ns, _ in segments))
    return idle, max(0, sum(idle.values()) - unavoidable)


def _replay(segments: Sequence[Segment]) -> dict[Node, int]:
    """Play the step twice, so that the second time starts with the backlog of a step before it."""
    backlog = 0
    idle: dict[Node, int] = {}
    for counts in (False, True):
        for node, host_ns, gpu_ns, syncs in segments:
            backlog += gpu_ns - host_ns
            if backlog < 0 and counts:
                idle[node] = idle.get(node, 0) - backlog
            if backlog < 0 or syncs:
                backlog = 0
    return idle
