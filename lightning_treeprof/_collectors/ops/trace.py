"""The timeline of an operator window, in the compact form that a report stores."""

from ..._events.call_tree import Node
from ..._record.model import Span, Trace
from ..ranges import range_name
from .events import Events

MAX_SPANS = 300_000


def make_trace(events: Events) -> tuple[Trace, bool]:
    """The trace, and whether it was cut at the limit."""
    origin = events.times[0] if events.times else 0
    launched = {kernel.flow for kernel in events.kernels}
    spans = _owner_spans(events)
    for call in events.calls:
        category = "launch" if call.flow in launched else "op"
        flow = call.flow if category == "launch" else 0
        spans.append((call.start, call.end, call.name, category, events.thread_name(call.thread), flow))
    spans += [(k.start, k.end, k.name, "kernel", f"GPU stream {k.thread}", k.flow) for k in events.kernels]
    is_cut = len(spans) > MAX_SPANS
    if is_cut:
        spans = sorted(spans)[:MAX_SPANS]
    names: dict[str, int] = {}
    index = names.setdefault
    packed = [
        Span(
            index(name, len(names)),
            index(kind, len(names)),
            index(track, len(names)),
            a - origin,
            b - a,
            flow,
        )
        for a, b, name, kind, track, flow in spans
    ]
    return Trace(tuple(names), tuple(packed)), is_cut


def _owner_spans(events: Events) -> list[tuple[int, int, str, str, str, int]]:
    spans: list[tuple[int, int, str, str, str, int]] = []
    opened: list[tuple[Node, int, str]] = []
    for time, (node, _, title) in zip(events.times, events.marks, strict=True):
        if node is not None and node.label.kind == "profiler":
            continue
        while opened and (node is None or not opened[-1][0].is_above(node)):
            ended, start, name = opened.pop()
            spans.append((start, time, name, ended.label.kind, "modules and regions", 0))
        entering = []
        while node is not None and not (opened and opened[-1][0] is node):
            entering.append((node, time, range_name(node) if node.parent else title))
            node = node.parent
        opened += reversed(entering)
    return spans
