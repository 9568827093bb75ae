"""Finds the call stack that made each node of an autograd graph."""

import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from threading import get_ident
from typing import Any

from .._events.call_tree import Frame
from .._events.log import Observer
from .._torch_private import next_sequence_number, sequence_number

# Events kept for each step and thread. The backward of earlier ones goes to the `backward` row.
MAX_EVENTS = 50_000
# torch frees a node that Python has seen by recursion, with up to 260 bytes of C stack for each in a chain.
MAX_CHAIN = 4_000
# A walk that is cut short may be on the same chain as earlier ones, which it cannot tell without seeing
# the nodes. So the limit falls with the number of cut walks whose graphs still live, from any run.
_LIMITS = (MAX_CHAIN, MAX_CHAIN // 4, 0)
_cuts: list["weakref.ref[_Cut]"] = []

# AccumulateGrad's sequence number. Such a node outlives the step, and runs straight after the node
# that made its gradient, whose owner is the right one for it too.
_ACCUMULATE = 2**64 - 1

# The stack that made a node, and the shallowest one between there and the node that runs before it.
Origin = tuple[Frame | None, Frame | None]


class _Cut:
    """Held by the nodes at which a walk stopped, so it lives as long as any chain that runs through them."""


def chain_limit() -> int:
    """How long a chain the next walk may follow."""
    _cuts[:] = [cut for cut in _cuts if cut() is not None]
    return _LIMITS[min(len(_cuts), len(_LIMITS) - 1)]


def roots_of(outputs: Iterable[Any]) -> list[Any]:
    """The outputs are tensors or gradient edges."""
    nodes = (getattr(output, "grad_fn", None) or getattr(output, "node", None) for output in outputs)
    return [node for node in nodes if node is not None and sequence_number(node) != _ACCUMULATE]


def walk(roots: list[Any], limit: int) -> tuple[list[int], list[Any], bool]:
    """Sequence numbers and nodes in the order that they run, and whether that is all of them."""
    chains = dict.fromkeys(roots, 1)
    queue = sorted((-sequence_number(root), id(root), root) for root in chains)
    numbers, nodes = [], []
    while queue:
        number, _, node = heappop(queue)
        numbers.append(-number)
        nodes.append(node)
        if (length := chains[node] + 1) > limit:
            _cuts.append(weakref.ref(cut := _Cut()))
            for end in (node, *(waiting for _, _, waiting in queue)):
                end.metadata.setdefault("treeprof", []).append(cut)
            return numbers, nodes, False
        for child, _ in node.next_functions:
            if child in chains:
                chains[child] = max(chains[child], length)
            elif child is not None and (number := sequence_number(child)) != _ACCUMULATE:
                chains[child] = length
                heappush(queue, (-number, id(child), child))
    return numbers, nodes, True


class Origins(Observer):
    """Notes autograd's next sequence number at each event. Each thread counts for itself."""

    def __init__(self) -> None:
        self._events: defaultdict[int, deque[tuple[int, Frame]]] = defaultdict(
            lambda: deque(maxlen=MAX_EVENTS)
        )

    def move(self, frame: Frame) -> None:
        self._events[get_ident()].append((next_sequence_number(), frame))

    def of(self, numbers: list[int]) -> tuple[list[Origin], bool]:
        """For falling sequence numbers. Also returns whether other threads have made nodes."""
        mine = self._events[get_ident()]
        others = [e for e in list(self._events.values()) if e is not mine and e and e[0][0] != e[-1][0]]
        origins = list(_search(numbers, mine))
        for events in others:
            found = _search(numbers, events.copy())
            origins = [a if a[0] else b for a, b in zip(origins, found, strict=True)]
        return origins, bool(others)


def _search(numbers: list[int], events: deque[tuple[int, Frame]]) -> Iterator[Origin]:
    """A search always follows an event, so a number past the last one is from another thread."""
    earlier = reversed(events)
    start, frame = next(earlier, (-1, None))[0], None
    for number in numbers:
        shallowest = frame
        while number < start:
            start, frame = next(earlier, (-1, None))
            if frame is None or (shallowest is not None and frame.depth < shallowest.depth):
                shallowest = frame
        yield frame, shallowest
