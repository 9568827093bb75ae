"""Turns torch's raw profiler events into nested operators, each with the row that ran it."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.autograd import DeviceType  # type: ignore[attr-defined]

from ..._events.call_tree import Node
from ..._progress import progress
from ..._torch_private import is_python_call
from ..._windows import Ops

MARK = "treeprof mark "

# Bookkeeping that torch's own tables leave out too.
_HIDDEN = {
    "[OutOfMemory]",
    "profiler::_record_function_enter",
    "profiler::_record_function_enter_new",
    "profiler::_record_function_exit",
    "aten::is_leaf",
    "aten::output_nr",
    "aten::_version",
}
_STACK_FRAMES = 8
_PACKAGE = __name__.partition(".")[0]


class Mark(NamedTuple):
    node: Node | None  # None: outside the window's steps
    phase: str
    title: str


class Call:
    """One operator, runtime call or kernel."""

    __slots__ = (
        "name", "start", "end", "thread", "mark", "parent", "self_ns", "children",
        "shapes", "stack", "flops", "flow", "is_scope", "place",
    )  # fmt: skip

    def __init__(self, name: str, start: int, end: int, thread: int) -> None:
        self.name = name
        self.start = start
        self.end = end
        self.thread = thread
        self.mark = -1
        self.parent: Call | None = None
        self.self_ns = end - start
        self.children = 0
        self.shapes: str | None = None
        self.stack: tuple[str, ...] | None = None
        self.flops = self.flow = 0
        self.is_scope = False
        self.place: Any = None


class Allocation(NamedTuple):
    call: Call | None
    mark: int
    on_gpu: bool
    nbytes: int


@dataclass
class Events:
    marks: list[Mark]
    times: list[int]
    main_thread: int
    calls: list[Call]  # parents first
    kernels: list[Call]  # `thread` is the stream
    allocations: list[Allocation]

    def thread_name(self, thread: int) -> str:
        return "main" if thread == self.main_thread else "autograd"


def parse(raw: list[Any], marks: list[Mark], window: Ops) -> Events:
    seen: list[tuple[int, int, int]] = []  # each mark's time, number and thread
    calls: list[Call] = []
    by_id: dict[int, Call] = {}
    runtime: list[tuple[Call, int]] = []
    kernels: list[tuple[Call, int]] = []
    memory: list[tuple[Call, bool, int]] = []
    forward_stacks: dict[tuple[int, int], tuple[str, ...] | None] = {}
    backward_calls: list[tuple[Call, tuple[int, int]]] = []
    cpu = DeviceType.CPU
    detailed = window.shapes or window.flops or window.stacks
    for event in progress(raw, "reading operators"):
        if window.stacks and is_python_call(event):
            continue
        name = event.name()
        if name.startswith(MARK):
            seen.append((event.start_ns(), int(name[len(MARK) :]), event.start_thread_id()))
            continue
        if name in _HIDDEN:
            continue
        call = Call(name, event.start_ns(), event.end_ns(), event.start_thread_id())
        if name == "[memory]":
            call.end = call.start
            memory.append((call, event.device_type() != cpu, event.nbytes()))
        elif event.device_type() != cpu:
            if not event.is_user_annotation():
                call.thread, call.flow = event.device_resource_id(), event.correlation_id()
                kernels.append((call, event.linked_correlation_id()))
        elif (link := event.linked_correlation_id()) or (name.startswith("cu") and "::" not in name):
            call.flow = event.correlation_id()
            runtime.append((call, link))
        elif not event.is_async() and event.end_thread_id() == call.thread:
            call.is_scope = event.is_user_annotation()
            by_id[event.correlation_id()] = call
            calls.append(call)
            if detailed:
                _add_details(call, event, window, forward_stacks, backward_calls)

    seen.sort()
    times = [time for time, _, _ in seen]
    events = Events([marks[n] for _, n, _ in seen], times, seen[0][2] if seen else 0, [], [], [])
    # The runtime's own thread numbers are of another kind than torch's.
    for call, link in runtime:
        caller = by_id.get(link)
        call.thread = caller.thread if caller else seen[max(0, bisect_right(times, call.start) - 1)][2]
        calls.append(call)
    _nest(events, calls + [call for call, _, _ in memory], [thread for _, _, thread in seen])
    for call, key in backward_calls:
        call.stack = forward_stacks.get(key, call.stack)
    if window.stacks:
        _inherit_backward_stacks(events.calls, {call for call, _ in backward_calls})
    events.calls = [call for call in events.calls if call.name != "[memory]"]
    events.allocations = [Allocation(call.parent, call.mark, gpu, nbytes) for call, gpu, nbytes in memory]
    _link_kernels(events, kernels, by_id, {call.flow: call for call, _ in runtime})
    return events


def _add_details(
    call: Call,
    event: Any,
    window: Ops,
    forward_stacks: dict[tuple[int, int], tuple[str, ...] | None],
    backward_calls: list[tuple[Call, tuple[int, int]]],
) -> None:
    if window.shapes and (shapes := event.shapes()):
        call.shapes = str(shapes)
    if window.flops:
        call.flops = event.flops()
    if window.stacks:
        frames = [f for f in event.stack() if not f.startswith(("<built-in", "nn.Module:")) and _is_users(f)]
        call.stack = tuple(frames[:_STACK_FRAMES]) or None
        if (number := event.sequence_nr()) >= 0:
            if forward_thread := event.fwd_thread_id():
                backward_calls.append((call, (forward_thread, number)))
            else:
                # Operators that make no node show the next node's number, so the last one is its maker.
                forward_stacks[call.thread, number] = call.stack


def _is_users(frame: str) -> bool:
    return _PACKAGE not in frame and "torch/nn/modules/module.py" not in frame


def _nest(events: Events, calls: list[Call], mark_threads: list[int]) -> None:
    """Give each call its mark, its parent and its self time, and keep those inside the window's steps."""
    times, marks = events.times, events.marks
    calls.sort(key=lambda call: (call.start, -call.end))
    stacks: defaultdict[int, list[Call]] = defaultdict(list)
    nested: list[tuple[Call, Call | None]] = []
    for call in calls:
        call.mark = mark = bisect_right(times, call.start) - 1
        holds_mark = mark + 1 < len(times) and times[mark + 1] < call.end
        if (
            holds_mark
            and call.name.startswith("autograd::engine::")
            and mark_threads[mark + 1] == call.thread
        ):
            # The hook that marks a node's owner runs inside the engine's span for that node.
            call.mark += marks[mark + 1].node is not None
        elif holds_mark and call.is_scope:
            # Such as `Optimizer.step` around its closure: the tree has better rows for what it holds.
            call.mark = -1
        if call.mark < 0 or marks[call.mark].node is None:
            call.mark = -1
            continue
        stack = stacks[call.thread]
        while stack and (stack[-1].end <= call.start or stack[-1].end < call.end):
            stack.pop()
        outer = stack[-1] if stack else None
        if outer is not None:
            outer.self_ns -= call.end - call.start
            outer.children += call.name != "[memory]"
        nested.append((call, outer))
        stack.append(call)
    for call, outer in nested:
        if outer is not None and outer.place is not None:
            call.parent = outer = outer.place if _same_owner(marks, call, outer) else None
        elif outer is not None and _same_owner(marks, call, outer):
            call.parent = outer
        else:
            outer = None
        if outer is not None and outer.name == call.name and outer.children == 1:
            # An overload that only forwards to another is one call, as in torch's tables.
            outer.self_ns += call.self_ns
            outer.children, call.place = call.children, outer
        else:
            events.calls.append(call)


def _same_owner(marks: list[Mark], call: Call, outer: Call) -> bool:
    return marks[call.mark].node is marks[outer.mark].node


def _inherit_backward_stacks(calls: list[Call], backward: set[Call]) -> None:
    for call in calls:
        if call.parent in backward and call.parent is not None:
            call.stack = call.parent.stack
            backward.add(call)


def _link_kernels(
    events: Events, kernels: list[tuple[Call, int]], by_id: dict[int, Call], launches: dict[int, Call]
) -> None:
    for kernel, link in kernels:
        launch = launches.get(kernel.flow)
        caller = by_id.get(link)
        if launch is not None and launch.mark >= 0:
            kernel.mark, kernel.parent = launch.mark, launch.parent
        elif caller is not None and caller.mark >= 0:
            kernel.mark, kernel.parent = caller.mark, caller.place or caller
        else:
            continue
        events.kernels.append(kernel)
