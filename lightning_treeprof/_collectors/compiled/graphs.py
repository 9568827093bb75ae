"""What is known of each compiled graph. It is worked out once, when an observed step first runs it."""

import weakref
from collections.abc import Callable, Container, Sequence
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from ..._events.call_tree import CallTree, Frame, Node
from ..._events.labels import Label
from ..._torch_private import inductor
from . import fusion, matching, sources
from .operations import Call, Operation, Trace
from .route import Place, Plan, Route
from .twin import Twin, twin_of
from .wrapper import Buffer, Kernel, Wrapper

# Kept for a graph, one for each place that runs it. Past this they are made again.
_MAX_ROUTES = 1_024


class Graph(NamedTuple):
    plan: Plan
    twin: Twin | None


def _plan(calls: list[Call], contents: matching.Contents, recomputing: Container[Kernel] | None) -> Plan:
    """`recomputing` is None for a forward graph."""
    owners, fused, repeated = [], set(), set()
    for kernel, operations in contents.items():
        # Inductor repeats cheap operations in any model. That is part of the gradient's work.
        is_recomputed = kernel in (recomputing or ()) and (
            kernel.is_product or any(operation.is_checkpointed for operation in operations)
        )
        owners.append(Place(fusion.owner(kernel, operations), is_recomputed))
        fused |= {Place(call, is_recomputed) for call in fusion.sharers(operations)}
        repeated |= {operation.call for operation in operations if is_recomputed}
    if recomputing is None:
        return Plan(False, [Place(call) for call in calls], owners, fused)
    places = [Place(call) for call in reversed(calls) if call.has_gradient]
    return Plan(True, places + [Place(call, True) for call in calls if call in repeated], owners, fused)


def _wrapper(code: inductor.Generated, inputs: Sequence[Any]) -> Wrapper:
    return Wrapper(
        code.source, code.function.__code__.co_firstlineno, [isinstance(x, Tensor) for x in inputs]
    )


class Traced:
    """One of Dynamo's graphs, which Inductor has made into a forward and a backward one."""

    def __init__(self, code: inductor.Generated, caller: inductor.Caller, inputs: Sequence[Any]) -> None:
        trace, wrapper = Trace(caller.traced), _wrapper(code, inputs)
        self.calls = trace.calls
        self._matched = matching.Forward(trace, wrapper, _given(trace, caller.arguments, inputs))
        plan = _plan(trace.calls, self._matched.contents, None)
        self.forward = Graph(plan, twin_of(code, wrapper))
        self.outermost = [call.path for call in trace.calls if call.parent is None]
        # By the labels of the outermost modules, and then of all. Layers that are alike share one graph.
        self.labels: dict[tuple[Label | None, ...], dict[Call, Label | None]] = {}
        self.routes: dict[tuple[int, bool, Frame], Route] = {}
        self._gives_tensor: list[bool] | None = None
        self._backward: Graph | None = None
        self._tried_backward = False

    def note_outputs(self, outputs: Sequence[Any]) -> None:
        if self._gives_tensor is None:
            self._gives_tensor = [isinstance(output, Tensor) for output in outputs]

    def backward(self, code: inductor.Generated, inputs: Sequence[Any]) -> Graph | None:
        if not self._tried_backward and self._gives_tensor is not None:
            self._tried_backward = True
            wrapper = _wrapper(code, inputs)
            # The forward graph's last tensors are the backward graph's first.
            taken = [buffer for buffer in wrapper.tensor_inputs() if inductor.is_saved(buffer.name)]
            outputs = zip(self._matched.wrapper.outputs, self._gives_tensor, strict=True)
            kept = [buffer or Buffer("constant") for buffer, is_tensor in outputs if is_tensor]
            matched = matching.Backward(
                self._matched, wrapper, dict(zip(taken[::-1], kept[::-1], strict=False))
            )
            plan = _plan(self.calls, matched.contents, matched.recomputing)
            self._backward = Graph(plan, twin_of(code, wrapper))
        return self._backward


class Binding(NamedTuple):
    """A graph, and the modules that it runs for."""

    traced: Traced
    labels: dict[Call, Label | None]


class Graphs:
    """Those of one run. It keeps none of torch's objects alive."""

    def __init__(self, tree: CallTree) -> None:
        self.fused: set[Node] = set()
        # The rows in or below which a graph has run.
        self.reached: set[Node] = set()
        self._tree = tree
        self._known: weakref.WeakKeyDictionary[fx.GraphModule, Traced | None] = weakref.WeakKeyDictionary()
        self._last_pieces: weakref.WeakKeyDictionary[CodeType, Traced] = weakref.WeakKeyDictionary()

    def note_reached(self, node: Node | None) -> None:
        while node is not None and node not in self.reached:
            self.reached.add(node)
            node = node.parent

    def bind(
        self,
        code: inductor.Generated,
        caller: inductor.Caller,
        inputs: Sequence[Any],
        label_of: Callable[[nn.Module], Label | None],
    ) -> Binding | None:
        def labels_at(paths: list[str]) -> tuple[Label | None, ...]:
            return tuple(None if m is None else label_of(m) for m in inductor.modules_at(paths, caller.frame))

        if caller.traced not in self._known:
            self._known[caller.traced] = None  # One that cannot be read is tried only once.
            self._known[caller.traced] = new = Traced(code, caller, inputs)
            self._link_pieces(new, caller.frame.f_code)
        if (traced := self._known[caller.traced]) is None:
            return None
        if (key := labels_at(traced.outermost)) not in traced.labels:
            labels = dict(zip(traced.calls, labels_at([call.path for call in traced.calls]), strict=True))
            sources.note_callers(labels, caller.frame)
            traced.labels[key] = labels
        return Binding(traced, traced.labels[key])

    def _link_pieces(self, traced: Traced, code: CodeType) -> None:
        """The graphs that one compiled function runs are pieces of one trace."""
        if (earlier := self._last_pieces.get(code)) is not None:
            open_calls = {call.key: call for call in earlier.calls}
            for call in traced.calls:
                if call.key in open_calls:
                    call.began_earlier = open_calls[call.key].ends_later = True
            earlier.routes.clear()
        self._last_pieces[code] = traced

    def route(self, binding: Binding, graph: Graph, top: Frame) -> Route:
        routes = binding.traced.routes
        if (key := (id(binding.labels), graph.plan.backward, top)) not in routes:
            if len(routes) >= _MAX_ROUTES:
                routes.clear()
            routes[key] = route = Route(graph.plan, binding.labels, self._tree, top)
            self.fused |= route.fused
            for node in route.nodes:
                self.note_reached(node)
        return routes[key]


def _given(trace: Trace, arguments: Sequence[Any], inputs: Sequence[Any]) -> list[Operation | None]:
    """Which of the trace's inputs each of the graph's is. Duplicates are dropped, and subclasses unpacked."""
    if len(inputs) == len(trace.inputs):
        return list(trace.inputs)
    pairs = zip(arguments, trace.inputs, strict=False)
    by_identity = {id(inner): given for value, given in pairs for inner in inductor.inner_tensors(value)}
    return [by_identity.get(id(value)) for value in inputs]
