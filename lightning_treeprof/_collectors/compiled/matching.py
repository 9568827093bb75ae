"""Works out which traced operations each kernel holds.

Inductor's caches keep no modules, so this uses only what is there on a hit too: Dynamo's trace, and the
wrapper. Products are matched first, by their parameters and their order. Any other kernel holds operations
that lie between two products, follow from what it reads, and have their names among its operators.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .operations import Call, Operation, Trace, Weight
from .wrapper import Buffer, Kernel, Wrapper

Contents = dict[Kernel, list[Operation]]

_ONLY_COPIES = re.compile(r"(cpp_fused|aten|to_copy|clone|unsafe|view|permute|transpose|t(?![a-z])|[\W\d_])*")


def owner(kernel: Kernel, operations: list[Operation]) -> Call | None:
    """The module of its heaviest operation; of several, the one with the most, and then the first."""
    heaviest = max((_weight_in(kernel, operation) for operation in operations), default=None)
    ordered = sorted(operations, key=lambda operation: operation.index)
    calls = Counter(operation.call for operation in ordered if _weight_in(kernel, operation) == heaviest)
    return max(calls, key=calls.__getitem__, default=None)


def sharers(operations: list[Operation]) -> set[Call | None]:
    """The modules that a kernel was fused from, if there are several."""
    calls = {operation.call for operation in operations if operation.weight}
    return calls if len(calls) > 1 else set()


def _weight_in(kernel: Kernel, operation: Operation) -> Weight:
    if kernel.is_product or operation.weight is not Weight.PRODUCT:
        return operation.weight
    return Weight.REDUCTION if _fits(kernel, operation) else Weight.PART


def _fits(kernel: Kernel, operation: Operation) -> bool:
    return operation.words.search(kernel.words) is not None


class _Flow(NamedTuple):
    """Where a buffer's data are in the trace: the last product behind them, and what may have made them."""

    place: float = -math.inf
    makers: frozenset[Operation] = frozenset()


def _merged(flows: Iterable[_Flow]) -> _Flow:
    places, makers = zip(_Flow(), *flows, strict=True)
    return _Flow(max(places), frozenset().union(*makers))


class _Pass:
    """The trace in the order of the forward pass, or of the backward one."""

    def __init__(self, trace: Trace, kernels: list[Kernel], *, backward: bool) -> None:
        self._backward = backward
        self._operations = [op for op in trace.operations if op.has_gradient or not backward]
        self._operations.sort(key=self.place_of)
        self._products = [op for op in self._operations if op.weight is Weight.PRODUCT]
        # Those that read no tensor, such as `arange`.
        self._sources = [op for op in self._operations if not (backward or op.inputs or op in trace.inputs)]
        # An operator that is made of others, as most gradients are, shows in no kernel's name.
        words = " ".join({kernel.words for kernel in kernels})
        heavy = {op.words for op in self._operations if Weight.ARITHMETIC < op.weight < Weight.PRODUCT}
        self._unnamed = {pattern for pattern in heavy if not pattern.search(words)}
        self.matched: Counter[Operation] = Counter()
        self.products: Contents = {}
        self._spans: dict[Operation, tuple[float, float]] = {}

    def place_of(self, operation: Operation) -> int:
        return -operation.index if self._backward else operation.index

    def _following(self, operation: Operation) -> list[Operation]:
        return [op for op in operation.inputs if op.has_gradient] if self._backward else operation.users

    def product(
        self, kernel: Kernel, given: list[Operation], place: float, matched: Counter[Operation]
    ) -> list[Operation]:
        """The one that takes most of the `given` inputs; of several, the next from `place` with work left."""
        votes = Counter(op for source in given for op in source.real_users() if op.weight is Weight.PRODUCT)
        fitting = [op for op in votes if _fits(kernel, op)] or [
            op for op in self._products if _fits(kernel, op)
        ]

        def rank(op: Operation) -> tuple[int, bool, bool, bool, float]:
            distance = self.place_of(op) - place
            is_spent = matched[op] >= self._most_kernels(op, kernel)
            return (
                -votes[op],
                matched is not self.matched and not op.is_checkpointed,
                is_spent,
                distance < 0,
                abs(distance) if place > -math.inf else self.place_of(op),
            )

        found = sorted(fitting, key=rank)[:1]
        matched.update(found)
        return found

    def _most_kernels(self, product: Operation, kernel: Kernel) -> float:
        if product.function.startswith("multi_head"):
            return math.inf
        if "attention" in kernel.words or "convolution" in kernel.words:
            return 1
        factors = min(2, sum(op.has_gradient for op in product.inputs)) if self._backward else 1
        return factors * (2 if "attention" in product.function else 1)

    def match_products(self, given: dict[Kernel, list[Operation]]) -> Contents:
        contents = self.products
        place = -math.inf
        for kernel in sorted(given, key=Kernel.place_in_graph):
            contents[kernel] = self.product(kernel, given[kernel], place, self.matched)
            place = max(map(self.place_of, contents[kernel]), default=place)
        self._find_spans()
        return contents

    def _find_spans(self) -> None:
        """For each operation: the last product that it needs, and the first that needs it."""
        starts = dict.fromkeys(self._operations, -math.inf)
        for operation in self._operations:
            start = self.place_of(operation) if operation in self.matched else starts[operation]
            for following in self._following(operation):
                starts[following] = max(starts[following], start)
        for operation in reversed(self._operations):
            ends = (
                self.place_of(op) if op in self.matched else self._spans.get(op, (0, math.inf))[1]
                for op in self._following(operation)
            )
            self._spans[operation] = starts[operation], min(ends, default=math.inf)

    def after_product(self, found: list[Operation], read: _Flow) -> _Flow:
        return _Flow(self.place_of(found[0]), frozenset(found)) if found else read

    def fused(self, kernel: Kernel, read: _Flow) -> tuple[list[Operation], _Flow]:
        """What a kernel that is no product holds, and where it leaves its data."""
        # Attention can be several products, with more of its own work between them.
        fed = {op for reader in kernel.readers() for op in self.products.get(reader, ())}
        if inner := [op for op in fed & read.makers if "attention" in op.function]:
            return inner, read
        reached = {op for op in read.makers if self._is_due(op, read.place)}
        stack = [op for maker in read.makers for op in self._following(maker)]
        stack += [op for op in self._sources if _fits(kernel, op)]
        while stack:
            operation = stack.pop()
            if operation in reached or not self._is_due(operation, read.place):
                continue
            if operation in self.matched:
                reached.add(operation)
            elif operation.weight <= Weight.ARITHMETIC or self._may_hold(kernel, operation):
                reached.add(operation)
                stack += self._following(operation)
        held = [op for op in reached if self._may_hold(kernel, op)]
        return held, _Flow(read.place, frozenset(reached) or read.makers)

    def _is_due(self, operation: Operation, place: float) -> bool:
        start, end = self._spans.get(operation, (math.inf, math.inf))
        return start <= place < end

    def _may_hold(self, kernel: Kernel, operation: Operation) -> bool:
        if operation in self.matched:
            return "softmax" in kernel.words and "attention" in operation.function
        if operation.words in self._unnamed:
            return not _ONLY_COPIES.fullmatch(kernel.words)
        return _fits(kernel, operation)


def _copied_from(buffer: Buffer) -> Buffer:
    """Past any kernels that read nothing else, such as casts."""
    while buffer.writer and not buffer.writer.is_product and len(buffer.writer.reads) == 1:
        buffer = buffer.writer.reads[0]
    return buffer


def _sole_users(inputs: Iterable[Operation]) -> list[Operation]:
    """The operations to which these inputs belong, as a parameter does."""
    return [users[0] for source in inputs if len(users := source.real_users()) == 1]


def _narrowed(
    held: list[Operation], sure: list[Operation], likely: Iterable[Operation] = ()
) -> list[Operation]:
    """A name does not tell two norms side by side apart, but their parameters and saved tensors do."""
    known = {*sure, *set(held).intersection(likely)}
    kinds = {op.function for op in known if op.weight is Weight.REDUCTION}
    return list(dict.fromkeys([*sure, *(op for op in held if op in known or op.function not in kinds)]))


def _fill_gaps(contents: Contents) -> None:
    """A kernel with nothing of its own goes with one that it feeds, or else one that feeds it."""
    for kernel in reversed(contents):
        if not contents[kernel]:
            neighbours = [*kernel.readers(), *(buffer.writer for buffer in kernel.reads if buffer.writer)]
            found = next((contents[other] for other in neighbours if contents[other]), [])
            found = [op for op in found if _fits(kernel, op)] or found
            contents[kernel] = sorted(found, key=lambda op: (-op.weight, op.index))[:1]


class Forward:
    def __init__(self, trace: Trace, wrapper: Wrapper, inputs: list[Operation | None]) -> None:
        """`inputs` says which of the trace's inputs each of the wrapper's is."""
        self.trace, self.wrapper, self.inputs = trace, wrapper, inputs
        self.order = order = _Pass(trace, wrapper.kernels, backward=False)
        self.given = {buffer: op for buffer, op in zip(wrapper.inputs, inputs, strict=True) if op}
        self.flows = {buffer: _Flow(makers=frozenset([op])) for buffer, op in self.given.items()}
        products = order.match_products({k: self._inputs_of(k) for k in wrapper.kernels if k.is_product})
        self.contents: Contents = {}
        for kernel in wrapper.kernels:
            read = _merged(self.flows.get(buffer, _Flow()) for buffer in kernel.reads)
            if kernel.is_product:
                found, written = products[kernel], order.after_product(products[kernel], read)
            else:
                found, written = order.fused(kernel, read)
                found = _narrowed(found, _sole_users(self.given[b] for b in kernel.reads if b in self.given))
            self.contents[kernel] = found
            self.flows.update(dict.fromkeys(kernel.writes, written))
        _fill_gaps(self.contents)

    def _inputs_of(self, kernel: Kernel) -> list[Operation]:
        return [op for buffer in kernel.reads if (op := self.given.get(_copied_from(buffer)))]


class Backward:
    """Its kernels compute gradients, or compute again what the forward graph did not save."""

    def __init__(self, forward: Forward, wrapper: Wrapper, saved: dict[Buffer, Buffer]) -> None:
        self._forward, self._saved = forward, saved
        self.contents: Contents = {}
        self.recomputing = _find_recomputation(wrapper, saved, forward.wrapper)
        self._gradients = _find_gradients(wrapper, forward.inputs)
        order = _Pass(forward.trace, wrapper.kernels, backward=True)
        products = [k for k in wrapper.kernels if k.is_product and k not in self.recomputing]
        matched = order.match_products({k: self._inputs_of(k) + self._gradients[k] for k in products})
        repeated: Counter[Operation] = Counter()
        start = _Flow(makers=frozenset(forward.trace.outputs))
        gradients = {buffer: start for buffer in wrapper.inputs if buffer not in saved}
        values = {buffer: forward.flows.get(source, _Flow()) for buffer, source in saved.items()}
        for kernel in wrapper.kernels:
            is_recomputing = kernel in self.recomputing
            flows, its_order = (values, forward.order) if is_recomputing else (gradients, order)
            read = _merged(flows.get(buffer, _Flow()) for buffer in kernel.reads)
            if kernel in matched:
                found, written = matched[kernel], order.after_product(matched[kernel], read)
            elif kernel.is_product:
                found = its_order.product(kernel, self._inputs_of(kernel), read.place, repeated)
                written = its_order.after_product(found, read)
            else:
                found, written = its_order.fused(kernel, read)
                own = self._inputs_of(kernel) if is_recomputing else self._gradients[kernel]
                savers = (saved[buffer].writer for buffer in kernel.reads if buffer in saved)
                found = _narrowed(
                    found, _sole_users(own), (op for k in savers if k for op in forward.contents[k])
                )
            self.contents[kernel] = found
            flows.update(dict.fromkeys(kernel.writes, written))
            if not (is_recomputing or kernel.is_product) and self.recomputing.intersection(kernel.readers()):
                read = _merged(values.get(buffer, _Flow()) for buffer in kernel.reads)
                values.update(dict.fromkeys(kernel.writes, forward.order.fused(kernel, read)[1]))
        _fill_gaps(self.contents)

    def _inputs_of(self, kernel: Kernel) -> list[Operation]:
        saved = (self._saved.get(_copied_from(buffer)) for buffer in kernel.reads)
        return [op for buffer in saved if buffer and (op := self._forward.given.get(_copied_from(buffer)))]


def _find_recomputation(wrapper: Wrapper, saved: dict[Buffer, Buffer], forward: Wrapper) -> set[Kernel]:
    """The kernels that read saved tensors and no gradient."""
    repeated = {kernel.node for kernel in forward.kernels if kernel.is_product and kernel.node}
    gradients = {buffer for buffer in wrapper.inputs if buffer not in saved}
    found = set()
    for kernel in wrapper.kernels:
        is_repeated = bool(kernel.reads) and gradients.isdisjoint(kernel.reads)
        # A library's product is named after its node, which is surer: one before it may be fused from both.
        if kernel.is_product and kernel.node and not kernel.is_generated:
            is_repeated = kernel.node in repeated
        if is_repeated:
            found.add(kernel)
        else:
            gradients.update(kernel.writes)
    # A fused kernel can do both, so not all that it writes is a gradient.
    for kernel in reversed(wrapper.kernels):
        is_output = any(not buffer.readers for buffer in kernel.writes)
        if kernel.writes and not (is_output or kernel.is_product) and found.issuperset(kernel.readers()):
            found.add(kernel)
    return found


def _find_gradients(wrapper: Wrapper, inputs: list[Operation | None]) -> dict[Kernel, list[Operation]]:
    """The inputs of the forward graph whose gradients each kernel makes."""
    gradients: defaultdict[Kernel, list[Operation]] = defaultdict(list)
    for buffer, given in zip(wrapper.outputs, inputs, strict=False):
        if buffer and buffer.writer and given:
            for kernel in (buffer.writer, *buffer.readers):
                gradients[kernel].append(given)
    for kernel in reversed(wrapper.kernels):
        # A cast, or the second stage of a sum, finishes the work of the kernel before it.
        first = kernel.reads[0].writer if not kernel.is_product and len(kernel.reads) == 1 else None
        if first and len(kernel.reads[0].readers) == 1:
            gradients[first] += gradients[kernel]
    return gradients
