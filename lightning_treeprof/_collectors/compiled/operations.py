"""The operations that Dynamo traced, each with the module calls around it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, cached_property

from torch import fx

from ..._torch_private import inductor
from .wrapper import USERS_KERNEL


class Weight(IntEnum):
    """A fused kernel goes to the module of its heaviest operation."""

    LAYOUT = 0
    # What a kernel can hold of a product that runs apart: its bias, or a cast of its input.
    PART = 1
    ARITHMETIC = 2
    FUNCTION = 3
    REDUCTION = 4
    PRODUCT = 5


_WEIGHTS = {
    Weight.PRODUCT: r"(bi)?linear|i?matmul|\w*mm|einsum|conv(\dd|olution|_transpose\dd)|\w*attention\w*",
    Weight.REDUCTION: r"\w*(norm|softmax|cross_entropy|loss|pool)\w*|mean|sum|var|std|logsumexp",
    Weight.ARITHMETIC: r"i?(add|sub|mul|truediv)|div|neg|dropout\w*",
    Weight.LAYOUT: r"(view|expand|type)(_as)?|reshape|(un)?flatten|(un)?squeeze|permute|transpose|t|getitem|"
    r"getattr|split|chunk|unbind|contiguous|clone|detach|to|float|half|bfloat16|size|(new_)?empty\w*|input|subgraph",
}
# What an operation is called in the names of its kernels, forward and backward, if not by its own name.
_KERNEL_WORDS = {
    r"(bi)?linear": r"[a-z]*mm|linear",
    # Inductor recognises attention that is written out.
    r"i?matmul|\w*mm|einsum": r"[a-z]*mm|linear|attention",
    r"conv(\dd|olution|_transpose\dd)": r"convolution|(add)?mm",
    r"multi_head_attention\w*": r"attention|[a-z]*mm|linear|softmax",
    r"\w*attention\w*": r"attention|bmm|softmax",
    r"cross_entropy\w*": r"softmax|nll_loss",
    r"\w*pool\w*": r"pool\dd|mean",
    r"instance_norm": r"batch_norm",
    r"rms_norm": r"rms_norm|pow",
    r"triton_kernel\w*": USERS_KERNEL,
    r"relu": r"relu|threshold",
    r"relu6": r"hardtanh",
    r"dropout\w*": r"dropout|bernoulli",
    r"interpolate": r"upsample|index",
    r"iadd": r"add",
    r"isub": r"sub",
    r"imul": r"mul",
    r"i?truediv": r"div",
    r"square": r"pow",
    r"reshape|(un)?flatten": r"view|clone",
    r"contiguous": r"clone",
    r"getitem": r"slice|select|index",
    r"chunk": r"split",
    r"to|type(_as)?|float|half|bfloat16": r"to_copy",
}


@cache
def _traits(function: str) -> tuple[Weight, re.Pattern[str]]:
    weight = next((w for w, names in _WEIGHTS.items() if re.fullmatch(names, function)), Weight.FUNCTION)
    words = next((w for names, w in _KERNEL_WORDS.items() if re.fullmatch(names, function)), None)
    return weight, re.compile(rf"(?<![a-z])(?:{words or re.escape(function)})(?![a-z])")


@dataclass(eq=False)
class Call:
    """One call of a module."""

    key: str
    path: str
    parent: "Call | None"
    # The Python frames around its first operation, and the call that made that operation.
    stack_trace: str
    first: "Call | None" = None
    has_gradient: bool = False
    # DDP cuts a trace into several graphs, without regard to modules.
    began_earlier: bool = False
    ends_later: bool = False

    def stack(self) -> list["Call"]:
        """Outermost first."""
        return [*self.parent.stack(), self] if self.parent else [self]


@dataclass(eq=False, repr=False)
class Operation:
    index: int
    function: str
    call: Call | None
    inputs: list["Operation"]
    has_gradient: bool
    is_checkpointed: bool = False
    users: list["Operation"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.weight, self.words = _traits(self.function)

    def fits(self, words: str) -> bool:
        """Whether a kernel with these operators' names can hold some of it."""
        return self.words.search(words) is not None

    @cached_property
    def real_users(self) -> list["Operation"]:
        """Those that compute with its value, past any views and casts."""
        found, stack = set(), list(self.users)
        while stack:
            if (user := stack.pop()) not in found:
                found.add(user)
                stack += user.users if user.weight is Weight.LAYOUT else ()
        return sorted((user for user in found if user.weight), key=lambda user: user.index)


class Trace:
    """Dynamo's graph with its subgraphs written out, such as a checkpointed block. It keeps no node."""

    def __init__(self, traced: fx.GraphModule) -> None:
        self.operations: list[Operation] = []
        self._calls: dict[tuple[Call | None, str], Call] = {}
        self.inputs = [self._add(node, "input", []) for node in traced.graph.find_nodes(op="placeholder")]
        self.outputs = [operation for operation in self._read(traced, self.inputs) if operation]
        # In the order in which they begin.
        self.calls = list(self._calls.values())
        for operation in self.operations:
            for call in operation.call.stack() if operation.call and operation.has_gradient else ():
                call.has_gradient = True

    def _add(self, node: fx.Node, function: str, inputs: list[Operation]) -> Operation:
        call, begun = None, []
        for key, path in inductor.module_stack(node) if function != "input" else ():
            if (call, key) not in self._calls:
                begun.append(
                    self._calls.setdefault((call, key), Call(key, path, call, node.stack_trace or ""))
                )
            call = self._calls[call, key]
        for outer in begun:
            outer.first = call
        operation = Operation(len(self.operations), function, call, inputs, inductor.has_gradient(node))
        self.operations.append(operation)
        for source in inputs:
            source.users.append(operation)
        return operation

    def _read(self, traced: fx.GraphModule, arguments: Sequence[Operation | None]) -> list[Operation | None]:
        """Returns the operations that make its outputs."""
        parameters = traced.graph.find_nodes(op="placeholder")
        made = dict(zip(reversed(parameters), reversed(arguments), strict=False))
        for node in traced.graph.nodes:
            sources = [made.get(argument) for argument in node.all_input_nodes]
            if node.op == "output":
                return sources
            if not node.op.startswith("call_") or inductor.is_number(node):
                continue
            first = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
            name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
            body = getattr(traced, str(first.target), None) if first and first.op == "get_attr" else None
            if isinstance(body, fx.GraphModule):
                passed = [made.get(value) if isinstance(value, fx.Node) else None for value in node.args]
                made[node] = self._add_subgraph(node, name, body, passed)
            else:
                made[node] = self._add(node, name.strip("_"), [source for source in sources if source])
                if first and (name == "setitem" or (name.endswith("_") and not name.endswith("__"))):
                    made[first] = made[node]
                elif name.startswith("triton_kernel"):
                    outputs = (arg for arg in node.all_input_nodes if "empty" in str(arg.target))
                    made.update(dict.fromkeys(outputs, made[node]))
        return []

    def _add_subgraph(
        self, node: fx.Node, name: str, body: fx.GraphModule, arguments: list[Operation | None]
    ) -> Operation:
        start = len(self.operations)
        outputs = [output for output in self._read(body, arguments) if output]
        for operation in self.operations[start:]:
            operation.is_checkpointed |= "checkpoint" in name
            # An `autograd.Function` runs its forward without gradients.
            operation.has_gradient |= "autograd" in name and inductor.has_gradient(node)
        return self._add(node, "subgraph", outputs)
