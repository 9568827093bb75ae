"""Each kernel's module as Inductor knows it while it generates code, worked out with none of treeprof's code.

treeprof cannot use these origins, since no cache keeps them. Here they are written into the generated code,
as a comment before each launch.
"""

import contextlib
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

from torch import fx, nn
from torch._inductor import ir
from torch._inductor.codegen.cpp import KernelGroup
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.utils import aggregate_origins
from torch._inductor.virtualized import V

_TAG = "# origin "
_LAUNCH = re.compile(r"[^#]*(\.run\(|cpp_fused|extern_kernels\.|torch\.ops\.|aten\.)")
# The stated rule for a fused kernel, heaviest first. Any other function has rank 3.
_RANKS = (
    (4, "norm|softmax|entropy|loss|pool|^(mean|sum|var|std|logsumexp)$"),
    (2, "^i?(add|sub|mul|truediv|div|neg)_?$|dropout"),
    (1, "linear|conv|mm$|matmul|einsum|attention"),
    (0, r"^((view|expand|type)(_as)?|reshape|(un)?flatten|(un)?squeeze|permute|transpose|t|contiguous|clone|"
        r"to|float|split|chunk|unbind|getitem|getattr|detach)$"),
)  # fmt: skip


class Operation(NamedTuple):
    """One of Dynamo's nodes, or its gradient."""

    number: int
    name: str
    function: str
    module: str | None  # None stands for the module that the graph runs in.
    is_gradient: bool

    @property
    def rank(self) -> int:
        return next((rank for rank, pattern in _RANKS if re.search(pattern, self.function)), 3)


class Origin:
    def __init__(self, is_backward: bool, nbytes: int, found: list[Operation], done: set[Any]) -> None:
        found.sort(key=lambda op: op.number)
        gradients = [op for op in found if op.is_gradient and is_backward]
        work = list({(op.name, op.module, op.rank): op for op in gradients or found}.values())
        # Inductor repeats cheap functions, such as a rotary embedding's, wherever their result is needed.
        work = [op for op in work if op not in done] or work
        done.update(op for op in work if op.rank == 3 and not op.is_gradient)
        heaviest = max((op.rank for op in work), default=0)
        counts = Counter(op.module for op in work if op.rank == heaviest)
        self.owner = max(counts, key=counts.__getitem__, default=None)
        self.modules = {op.module for op in work if op.rank or not heaviest}
        self.direction = "backward" if is_backward else "forward"
        self.is_recomputed = is_backward and bool(found) and not gradients
        self.nbytes = nbytes


@contextlib.contextmanager
def noting(model: nn.Module, prefix: str = "") -> Iterator[None]:
    """Around the compilation of `model`."""
    names = {str(id(module)): name for name, module in model.named_modules(prefix=prefix)}

    def noted(owner: type, method: str, work_of: Callable[..., Any]) -> Any:
        original = getattr(owner, method)

        def note(this: Any, *args: Any, **kwargs: Any) -> Any:
            work = work_of(this, *args)
            V.graph.wrapper_code.make_comment(_TAG + json.dumps(_origin(work, names)))
            return original(this, *args, **kwargs)

        return mock.patch.object(owner, method, note)

    with (
        noted(ir.ExternKernel, "codegen_comment", lambda kernel, *_: kernel),
        noted(TritonScheduling, "codegen_comment", lambda _, nodes, *rest: list(nodes)),
        noted(KernelGroup, "call_kernel", lambda group, *_: list(group.scheduled_nodes)),
    ):
        yield


def _origin(work: Any, names: dict[str, str]) -> tuple[bool, int, list[Operation]]:
    nodes = sorted(node for node in aggregate_origins(work) if node.op == "call_function")
    if isinstance(work, ir.ExternKernel):  # The other nodes only made its inputs.
        nodes, work = nodes[-1:], [V.graph.scheduler.current_node]
    nbytes = sum(node.get_read_write_buffers_sizes() for node in work if hasattr(node, "get_nodes"))
    operations = dict.fromkeys(filter(None, (_operation(node, names) for node in nodes)))
    # A node that a pass has replaced, such as a padded product, has lost its origin. Its user has the same.
    while not operations and nodes and (nodes := list(nodes[-1].users)[:1]):
        operations = dict.fromkeys(filter(None, [_operation(nodes[0], names)]))
    return V.graph.is_backward, nbytes, list(operations)


def _operation(node: fx.Node, names: dict[str, str]) -> Operation | None:
    meta = node.meta
    if not (source := meta.get("fwd_source_fn_stack") or meta.get("source_fn_stack")):
        return None
    name, target = source[-1]
    stack = meta.get("fwd_nn_module_stack") or meta.get("nn_module_stack") or {}
    modules = [names[key] for call in stack if (key := call.partition("@")[0]) in names]
    function = getattr(target, "__name__", str(target)).lower()
    # A linear layer's views are only views, and the softmax in attention is a reduction.
    if part := re.search(
        r"softmax|(?<=[._])(view|t|transpose|permute|expand)(?=\.)", str(meta.get("original_aten"))
    ):
        function = part[0]
    is_gradient = meta.get("partitioner_tag") == "is_backward"
    return Operation(meta.get("seq_nr", 0), name, function, modules[-1] if modules else None, is_gradient)


def launches(source: str) -> dict[int, Origin]:
    """By line number."""
    found, origin, done = {}, None, set()
    for number, line in enumerate(source.split("\n"), 1):
        if line.lstrip().startswith(_TAG):
            is_backward, nbytes, fields = json.loads(line.lstrip().removeprefix(_TAG))
            operations = [Operation(*values) for values in fields]
            origin = Origin(is_backward, nbytes, operations, done)
        elif origin and _LAUNCH.match(line):
            found[number], origin = origin, None
    return found


@contextlib.contextmanager
def around_launches(around: Callable[[Origin], contextlib.AbstractContextManager]) -> Iterator[None]:
    """Traces the generated functions, and runs each launch's line in the context that `around` gives."""
    call = CompiledFxGraph.__call__

    def traced(graph: CompiledFxGraph, inputs: Any) -> Any:
        origins, scope = launches(graph.source_code), contextlib.ExitStack()

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            scope.close()
            if event == "line" and frame.f_lineno in origins:
                scope.enter_context(around(origins[frame.f_lineno]))
            return on_line

        sys.settrace(lambda frame, *_: on_line if graph.cache_key in frame.f_code.co_filename else None)
        try:
            return call(graph, inputs)
        finally:
            sys.settrace(None)

    with mock.patch.object(CompiledFxGraph, "__call__", traced):
        yield
