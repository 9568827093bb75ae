"""The timeline of an operator window, in the compact form that a report stores."""

from collections.abc import Iterator

from ..._events.call_tree import Node
from ..._record.model import Span, Trace
from ..ranges import path_to, range_name, step_name
from .events import Events

MAX_SPANS = 300_000

# Start, end, name, category, track and flow.
_Span = tuple[int, int, str, str, str, int]


def make_trace(events: Events) -> tuple[Trace, bool]:
    """The trace, and whether it was cut at the limit."""
    launched = {kernel.flow for kernel in events.kernels}
    spans = list(_owner_spans(events))
    for call in events.calls:
        category, flow = ("launch", call.flow) if call.flow in launched else ("op", 0)
        spans.append((call.start, call.end, call.name, category, events.thread_name(call), flow))
    spans += [(k.start, k.end, k.name, "kernel", f"GPU stream {k.thread}", k.flow) for k in events.kernels]
    if is_cut := len(spans) > MAX_SPANS:
        spans = sorted(spans)[:MAX_SPANS]
    names = tuple(dict.fromkeys(text for span in spans for text in span[2:5]))
    index = {name: position for position, name in enumerate(names)}
    packed = tuple(
        Span(index[name], index[category], index[track], start - events.marks[0].time, end - start, flow)
        for start, end, name, category, track, flow in spans
    )
    return Trace(names, packed), is_cut


def _owner_spans(events: Events) -> Iterator[_Span]:
    opened: dict[Node, tuple[int, str]] = {}  # each with its start and name
    for mark in events.marks:
        if mark.node and mark.node.label.kind == "profiler":
            continue
        path = path_to(mark.node)
        while list(opened) != path[: len(opened)]:
            node, (start, name) = opened.popitem()
            yield start, mark.time, name, node.label.kind, "modules and regions", 0
        for node in path[len(opened) :]:
            opened[node] = mark.time, range_name(node) if node.parent else step_name(mark.step)
