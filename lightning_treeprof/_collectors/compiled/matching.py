"""Works out which traced operations each kernel holds.

Inductor's caches keep no modules, so this uses only what is there on a hit too: Dynamo's trace, and the
wrapper. Products are matched first, by their parameters and their order. Any other kernel holds operations
that lie between two products, follow from what it reads, and have their names among its operators.
"""

from collections import defaultdict
from collections.abc import Iterable

from .operations import Operation, Trace, Weight
from .passes import Flow, Pass, merged
from .wrapper import Buffer, Kernel, Wrapper

Contents = dict[Kernel, list[Operation]]


class Forward:
    def __init__(self, trace: Trace, wrapper: Wrapper, inputs: list[Operation | None]) -> None:
        """`inputs` says which of the trace's inputs each of the wrapper's is."""
        self.trace, self.wrapper, self.inputs = trace, wrapper, inputs
        self._given = {buffer: op for buffer, op in zip(wrapper.inputs, inputs, strict=True) if op}
        self.flows = {buffer: Flow(makers=frozenset([op])) for buffer, op in self._given.items()}
        self.order = Pass(trace, wrapper.kernels, backward=False)
        self.order.match_products({k: self.inputs_behind(k.reads) for k in wrapper.kernels if k.is_product})
        self.contents: Contents = {kernel: [] for kernel in wrapper.kernels}
        for kernel in wrapper.kernels if trace.calls else ():
            held, written = self.order.follow(kernel, _read_by(kernel, self.flows))
            self.flows.update(dict.fromkeys(kernel.writes, written))
            own = [self._given[buffer] for buffer in kernel.reads if buffer in self._given]
            self.contents[kernel] = held if kernel.is_product else _narrowed(held, own)
        _fill_gaps(self.contents)

    def inputs_behind(self, buffers: Iterable[Buffer]) -> list[Operation]:
        return [op for buffer in buffers if (op := self._given.get(_copied_from(buffer)))]


class Backward:
    """Its kernels compute gradients, or compute again what the forward graph did not save."""

    def __init__(self, forward: Forward, wrapper: Wrapper, saved: dict[Buffer, Buffer]) -> None:
        """`saved` says which of the forward graph's outputs each of its inputs is, if not a gradient."""
        self._forward, self._saved = forward, saved
        self.recomputing = _find_recomputation(wrapper, saved, forward)
        self._results = _find_results(wrapper, forward.inputs)
        self._values = {buffer: forward.flows.get(source, Flow()) for buffer, source in saved.items()}
        start = Flow(makers=frozenset(forward.trace.outputs))
        self._gradients = {buffer: start for buffer in wrapper.inputs if buffer not in saved}
        self._order = Pass(forward.trace, wrapper.kernels, backward=True)
        products = [k for k in wrapper.kernels if k.is_product and k not in self.recomputing]
        self._order.match_products({k: self._inputs_of(k) + self._results[k] for k in products})
        self.contents: Contents = {kernel: [] for kernel in wrapper.kernels}
        for kernel in wrapper.kernels if forward.trace.calls else ():
            self.contents[kernel] = self._match(kernel)
        _fill_gaps(self.contents)

    def _match(self, kernel: Kernel) -> list[Operation]:
        if kernel in self.recomputing:
            held, own = self._recompute(kernel), self._inputs_of(kernel)
        else:
            held, written = self._order.follow(kernel, _read_by(kernel, self._gradients))
            self._gradients.update(dict.fromkeys(kernel.writes, written))
            own = self._results[kernel]
            if not kernel.is_product and self.recomputing.intersection(kernel.readers()):
                self._recompute(kernel)
        savers = (self._saved[buffer].writer for buffer in kernel.reads if buffer in self._saved)
        likely = (op for saver in savers if saver for op in self._forward.contents[saver])
        return held if kernel.is_product else _narrowed(held, own, likely)

    def _recompute(self, kernel: Kernel) -> list[Operation]:
        order, read = self._forward.order, _read_by(kernel, self._values)
        if kernel.is_product:
            order.match_repeated(kernel, self._inputs_of(kernel), read)
        held, written = order.follow(kernel, read)
        self._values.update(dict.fromkeys(kernel.writes, written))
        return held

    def _inputs_of(self, kernel: Kernel) -> list[Operation]:
        return self._forward.inputs_behind(
            filter(None, map(self._saved.get, map(_copied_from, kernel.reads)))
        )


def _read_by(kernel: Kernel, flows: dict[Buffer, Flow]) -> Flow:
    return merged(flows[buffer] for buffer in kernel.reads if buffer in flows)


def _copied_from(buffer: Buffer) -> Buffer:
    """Past any kernels that read nothing else, such as casts."""
    while buffer.writer and not buffer.writer.is_product and len(buffer.writer.reads) == 1:
        buffer = buffer.writer.reads[0]
    return buffer


def _narrowed(
    held: list[Operation], own: list[Operation], likely: Iterable[Operation] = ()
) -> list[Operation]:
    """A name does not tell two norms side by side apart, but their `own` parameters and saved tensors do."""
    sure = [source.real_users[0] for source in own if len(source.real_users) == 1]
    known = {*sure, *set(held).intersection(likely)}
    kinds = {op.function for op in known if op.weight is Weight.REDUCTION}
    return list(dict.fromkeys([*sure, *(op for op in held if op in known or op.function not in kinds)]))


def _fill_gaps(contents: Contents) -> None:
    """A kernel with nothing of its own goes with one that it feeds, or else one that feeds it."""
    for kernel in reversed(contents):
        if not contents[kernel]:
            neighbours = [*kernel.readers(), *(buffer.writer for buffer in kernel.reads if buffer.writer)]
            found = next((contents[other] for other in neighbours if contents[other]), [])
            found = [op for op in found if op.fits(kernel.words)] or found
            contents[kernel] = sorted(found, key=lambda op: (-op.weight, op.index))[:1]


def _find_recomputation(wrapper: Wrapper, saved: dict[Buffer, Buffer], forward: Forward) -> set[Kernel]:
    """The kernels that read saved tensors and no gradient."""
    earlier = {(kernel.callee, kernel.node) for kernel in forward.wrapper.kernels if kernel.is_product}
    has_checkpoints = any(operation.is_checkpointed for operation in forward.trace.operations)
    gradients = {buffer for buffer in wrapper.inputs if buffer not in saved}
    found = set()
    for kernel in wrapper.kernels:
        is_repeated = bool(kernel.reads) and gradients.isdisjoint(kernel.reads)
        # A kernel can be fused from both kinds of work, so not all that it writes is a gradient.
        # A library's product keeps its name, which settles it.
        if kernel.is_product and kernel.node and not kernel.is_generated:
            is_repeated = (is_repeated or has_checkpoints) and (kernel.callee, kernel.node) in earlier
        if is_repeated:
            found.add(kernel)
        else:
            gradients.update(kernel.writes)
    for kernel in reversed(wrapper.kernels):
        is_output = any(not buffer.readers for buffer in kernel.writes)
        if kernel.writes and not (is_output or kernel.is_product) and found.issuperset(kernel.readers()):
            found.add(kernel)
    return found


def _find_results(wrapper: Wrapper, inputs: list[Operation | None]) -> dict[Kernel, list[Operation]]:
    """The inputs of the forward graph whose gradients each kernel makes."""
    results: defaultdict[Kernel, list[Operation]] = defaultdict(list)
    for buffer, given in zip(wrapper.outputs, inputs, strict=False):
        if buffer and buffer.writer and given:
            for kernel in (buffer.writer, *buffer.readers):
                results[kernel].append(given)
    for kernel in reversed(wrapper.kernels):
        # A cast, or the second stage of a sum, finishes the work of the kernel before it.
        first = kernel.reads[0].writer if not kernel.is_product and len(kernel.reads) == 1 else None
        if first and len(kernel.reads[0].readers) == 1:
            results[first] += results[kernel]
    return results
