"""Gives each part of a backward pass to the forward call that made it."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from . import torch_private
from .detail import Detail, authors_of
from .nodes import BACKWARD, BACKWARD_PASS, GRADIENT_SYNC, RECOMPUTATION
from .timeline import Frame, Timeline
from .torch_private import never_compiled, next_sequence_number, sequence_number

# AccumulateGrad's sequence number. Such a node outlives the step, and runs straight after the node
# that made its gradient, whose owner is the right one for it too.
_ACCUMULATE = 2**64 - 1


def _roots(outputs: Iterable[Any]) -> list[Any]:
    """The outputs are tensors or gradient edges."""
    nodes = (getattr(output, "grad_fn", None) or getattr(output, "node", None) for output in outputs)
    return [node for node in nodes if node is not None and sequence_number(node) != _ACCUMULATE]


class SyncMark:
    """All that an ordinary step needs of a pass: the moment when only the wait for other ranks is left."""

    def __init__(self, timeline: Timeline, outputs: Iterable[Any], fail: Callable[[Exception], None]) -> None:
        self._timeline = timeline
        self._fail = fail
        self._handles = [root.register_prehook(self._started) for root in _roots(outputs)[:1]]

    @never_compiled
    def _started(self, _: object) -> None:
        torch_private.after_backward(self._ended)

    @never_compiled
    def _ended(self) -> None:
        try:
            self._timeline.open(GRADIENT_SYNC)
        except Exception as error:
            self._fail(error)

    def detach(self) -> None:
        self._timeline.close(GRADIENT_SYNC)
        for handle in self._handles:
            handle.remove()


class BackwardPass:
    """The hooks of one run of the engine. It keeps handles, never nodes, which keep tensors alive."""

    def __init__(
        self,
        timeline: Timeline,
        detail: Detail,
        fail: Callable[[Exception], None],
        *,
        times_sync: bool,
    ) -> None:
        self._timeline = timeline
        self._detail = detail
        self._fail = fail
        self._times_sync = times_sync
        self._base = timeline.top
        self._handles: list[RemovableHandle] = []
        # Forward calls whose backward is open, and those that enclose this pass and so have none.
        self._mirrors: dict[Frame, Frame] = {}
        self._enclosing: set[Frame] = set()
        self._outermost = detail.backward_node is None
        self._end_queued = not self._outermost
        # A graph that spans devices runs in several threads at once.
        self._lock = threading.RLock()

    def attach(self, outputs: Iterable[Any], *, partial_pass: bool) -> None:
        for listener in self._detail.listeners:
            listener.pause()
        if self._outermost:
            self._detail.backward_node = self._base.node
        frame = self._base
        while frame not in self._enclosing:
            self._enclosing.add(frame)
            frame = frame.up
        self._detail.authors[threading.get_ident()][next_sequence_number()] = self._base
        self._hook(_nodes_in_running_order(_roots(outputs)), partial_pass)

    def _hook(self, nodes: list[tuple[int, Any]], partial_pass: bool) -> None:
        detail = self._detail
        mine = detail.authors[threading.get_ident()]
        others = [a for a in detail.authors.values() if a is not mine and len(a) > 1]
        numbers = [number for number, _ in nodes]
        authors = list(authors_of(numbers, mine))
        for other in others:
            authors = [a or b for a, b in zip(authors, authors_of(numbers, other.copy()), strict=True)]
        # The engine runs one thread's nodes by falling sequence number, so a hook is needed only where
        # the author changes. That fails if it may skip nodes, or if several threads made them.
        hook_all = partial_pass or (self._outermost and bool(others))
        previous: object = self
        for author, (_, node) in zip(authors, nodes, strict=True):
            if hook_all or author is not previous:
                self._handles.append(node.register_prehook(partial(self._reached, author)))
                previous = author
        if nodes and self._times_sync:
            # FSDP can queue its final wait before our end mark; this keeps it out of the first layer.
            self._handles.append(nodes[-1][1].register_hook(lambda _, __: self._reached(None, None)))

    def detach(self) -> None:
        timeline = self._timeline
        now = timeline.clock()
        timeline.unwind(self._base, now)
        for listener in self._detail.listeners:
            listener.pause()
        for handle in self._handles:
            handle.remove()
        if self._outermost:
            self._detail.backward_node = None
        timeline.observe(now)

    @never_compiled
    def _reached(self, author: Frame | None, _: object) -> None:
        try:
            with self._lock:
                now = self._timeline.clock()
                if not self._end_queued:
                    self._end_queued = True
                    torch_private.after_backward(self._ended)
                self._mirror(author, now)
                self._timeline.observe(now)
        except Exception as error:
            self._fail(error)

    def _mirror(self, author: Frame | None, now: int) -> None:
        """Make the open calls the mirror image of those that were open when `author` made the node."""
        timeline, mirrors = self._timeline, self._mirrors
        chain = []
        keep = self._base
        while author is not None and author not in self._enclosing:
            if author in mirrors:
                keep = mirrors[author]
                break
            if author.label is BACKWARD_PASS or author.label is RECOMPUTATION:
                break
            if author.label.kind in ("module", "region"):
                chain.append(author)
            author = author.up
        if timeline.top is not keep:
            timeline.unwind(keep, now)
        while mirrors and next(reversed(mirrors.values())) is not keep:
            mirrors.popitem()
        for frame in reversed(chain):
            # A pass inside another, from reentrant checkpointing, hangs under the outermost one.
            is_first = timeline.top is self._base
            parent = (self._detail.backward_node if is_first else None) or timeline.top.node
            label = frame.label
            place = timeline.shape.callee if label.kind == "module" else timeline.shape.child
            timeline.push(label, parent.callees.get(label) or place(parent, label, BACKWARD), now)
            timeline.top.lifted = is_first and not self._outermost
            mirrors[frame] = timeline.top

    @never_compiled
    def _ended(self) -> None:
        """Runs before DDP's own final callback, which waits for the all-reduce."""
        try:
            timeline = self._timeline
            now = timeline.clock()
            timeline.unwind(self._base, now)
            if self._times_sync:
                timeline.push(GRADIENT_SYNC, timeline.shape.child(self._base.node, GRADIENT_SYNC), now)
            timeline.observe(now)
        except Exception as error:
            self._fail(error)


def _nodes_in_running_order(roots: list[Any]) -> list[tuple[int, Any]]:
    seen = set(roots)
    queue = list(seen)
    found = []
    for node in queue:
        if (number := sequence_number(node)) != _ACCUMULATE:
            found.append((number, node))
            for child, _ in node.next_functions:
                if child is not None and child not in seen:
                    seen.add(child)
                    queue.append(child)
    found.sort(key=itemgetter(0), reverse=True)
    return found


def run_in_autograd_thread(device: torch.device, action: Callable[[], None]) -> None:
    """Run `action` in the thread in which the engine runs this device's nodes."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device=device, requires_grad=True)
        output = leaf.clone()
        output.register_hook(lambda _: action())
        torch.autograd.grad(output, leaf)
