"""A detailed step: one that sees modules, and tells listeners of every change of owner."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from threading import get_ident

from torch import nn

from .catalog import Catalog
from .nodes import CALL, RECOMPUTATION, RECOMPUTE, Node
from .timeline import Frame, Timeline
from .torch_private import next_sequence_number

# Marks kept per step and thread. Host times are summed in place and need none.
MAX_MARKS = 50_000


class Listener:
    """Another clock, or a trace, that follows the marks of a detailed step."""

    def moved(self, node: Node) -> None:
        """From here on, `node` owns the time."""

    def pause(self) -> None:
        """The profiler starts some long work of its own, which the next `moved` ends."""

    def end(self) -> None:
        """The step is over."""


# For one thread: autograd's next sequence number at a mark, and the call that made the nodes from it on.
Authors = dict[int, Frame]


def authors_of(numbers: Iterable[int], authors: Authors) -> Iterator[Frame | None]:
    """The call that made each node, for falling sequence numbers.

    Every search follows a mark, so a number past the last mark is from another thread.
    """
    marks = reversed(authors.items())
    start, author = next(marks, (-1, None))[0], None
    for number in numbers:
        while number < start:
            start, author = next(marks, (-1, None))
        yield author


class Detail:
    def __init__(self, timeline: Timeline, catalog: Catalog, listeners: list[Listener]) -> None:
        self.timeline = timeline
        self.listeners = listeners
        # Sequence numbers count per thread, and backward makes nodes too when it recomputes.
        self.authors: defaultdict[int, Authors] = defaultdict(dict)
        # The row of the outermost running backward pass.
        self.backward_node: Node | None = None
        self._catalog = catalog
        self._entered: tuple[Frame, nn.Module] | None = None
        self._sealed: Frame | None = None
        catalog.allow_rescan()

    def moved(self, frame: Frame) -> None:
        authors = self.authors[get_ident()]
        authors[next_sequence_number()] = frame
        if len(authors) > MAX_MARKS:
            self.authors[get_ident()] = dict(islice(authors.items(), MAX_MARKS // 2, None))
        for listener in self.listeners:
            listener.moved(frame.node)

    def enter(self, module: nn.Module) -> Frame | None:
        """Open a module's call. Returns the frame for `leave`, or None if the call is not to be seen."""
        timeline = self.timeline
        now = timeline.clock()
        # What a compiled block calls eagerly depends on its graph breaks, so the block stays one leaf.
        if self._sealed is not None:
            return None
        label = self._catalog.find(module)
        caller = timeline.top
        if label is None or (caller.label is label and self._is_inside_its_wrapper(module)):
            timeline.charge(now)
            return None
        if self.backward_node is not None and not caller.node.recomputing:
            timeline.push(RECOMPUTATION, timeline.shape.child(self.backward_node, RECOMPUTATION), now)
            timeline.top.lifted = True
        holder = timeline.top
        parent = holder.node
        role = RECOMPUTE if parent.recomputing else CALL
        timeline.push(label, parent.callees.get(label) or timeline.shape.callee(parent, label, role), now)
        frame = timeline.top if holder is caller else holder
        self._entered = timeline.top, module
        if label.compiled:
            self._sealed = frame
        timeline.observe(now)
        return frame

    def _is_inside_its_wrapper(self, module: nn.Module) -> bool:
        entered = self._entered
        return entered is not None and entered[0] is self.timeline.top and entered[1] is not module

    def leave(self, frame: Frame) -> None:
        timeline = self.timeline
        now = timeline.clock()
        self._entered = None
        if self._sealed is frame:
            self._sealed = None
        if timeline.top is frame:
            timeline.pop(now)
        elif timeline.holds(frame):
            timeline.unwind(frame.up, now)
        else:
            return
        timeline.observe(now)
