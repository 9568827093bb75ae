"""A trace as one pass runs through it: its products, and what lies between them.

A product is a matrix product, a convolution or attention. Each has kernels of its own, in the trace's order.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from .operations import Operation, Trace, Weight
from .wrapper import Kernel

_ONLY_COPIES = re.compile(r"(cpp_fused|aten|to_copy|clone|unsafe|view|permute|transpose|t(?![a-z])|[\W\d_])*")


class Flow(NamedTuple):
    """Where a buffer's data are in the trace: the last product behind them, and what may have made them."""

    place: float = -math.inf
    makers: frozenset[Operation] = frozenset()


def merged(flows: Iterable[Flow]) -> Flow:
    places, makers = zip(Flow(), *flows, strict=True)
    return Flow(max(places), frozenset().union(*makers))


class Pass:
    def __init__(self, trace: Trace, kernels: list[Kernel], *, backward: bool) -> None:
        self._backward = backward
        self._operations = [op for op in trace.operations if op.has_gradient or not backward]
        self._operations.sort(key=self._place_of)
        self._products = [op for op in self._operations if op.weight is Weight.PRODUCT]
        # Those that read no tensor, such as `arange`.
        self._sources = [
            op for op in self._operations if not (backward or op.inputs or op.function == "input")
        ]
        # An operator that is made of others, as many gradients are, shows in no kernel's name.
        words = " ".join({kernel.words for kernel in kernels})
        heavy = {op.words for op in self._operations if Weight.ARITHMETIC < op.weight < Weight.PRODUCT}
        self._unnamed = {pattern for pattern in heavy if not pattern.search(words)}
        self._matches: dict[Kernel, Operation | None] = {}
        # How many kernels each product has, and has again in the backward graph.
        self._launches: Counter[Operation] = Counter()
        self._repeats: Counter[Operation] = Counter()
        # For each operation: the place of the last product that it needs, and of the first that needs it.
        self._spans: dict[Operation, tuple[float, float]] = {}

    def _place_of(self, operation: Operation) -> int:
        return -operation.index if self._backward else operation.index

    def _following(self, operation: Operation) -> list[Operation]:
        return [op for op in operation.inputs if op.has_gradient] if self._backward else operation.users

    # Products

    def match_products(self, inputs: dict[Kernel, list[Operation]]) -> None:
        """For each kernel, `inputs` are those of the trace's that it reads, or makes the gradient of."""
        place: float = min(map(self._place_of, self._products), default=0)
        for kernel in sorted(inputs, key=Kernel.place_in_graph):
            found = self._matches[kernel] = self._choose(kernel, inputs[kernel], place, again=False)
            place = self._place_of(found) if found else place
        self._find_spans()

    def match_repeated(self, kernel: Kernel, inputs: list[Operation], read: Flow) -> None:
        """For a product of this pass that the backward graph computes again."""
        self._matches[kernel] = self._choose(kernel, inputs, max(0, read.place), again=True)

    def _choose(
        self, kernel: Kernel, inputs: list[Operation], place: float, *, again: bool
    ) -> Operation | None:
        """The product that takes most of the inputs; of several, the next from `place` with work left."""
        votes = Counter(op for source in inputs for op in source.real_users if op.weight is Weight.PRODUCT)
        launches = self._repeats if again else self._launches

        def rank(op: Operation) -> tuple[int, bool, bool, bool, float]:
            distance = self._place_of(op) - place
            is_spent = launches[op] >= self._most_launches(op, kernel)
            return -votes[op], again and not op.is_checkpointed, is_spent, distance < 0, abs(distance)

        voted = [op for op in votes if op.fits(kernel.words)]
        if found := min(
            voted or (op for op in self._products if op.fits(kernel.words)), key=rank, default=None
        ):
            launches[found] += 1
        return found

    def _most_launches(self, product: Operation, kernel: Kernel) -> float:
        if product.function.startswith("multi_head"):
            return math.inf
        if "attention" in kernel.words or "convolution" in kernel.words:
            return 1
        factors = min(2, sum(op.has_gradient for op in product.inputs)) if self._backward else 1
        return factors * (2 if "attention" in product.function else 1)

    def _find_spans(self) -> None:
        starts = dict.fromkeys(self._operations, -math.inf)
        for operation in self._operations:
            start = self._place_of(operation) if operation in self._launches else starts[operation]
            for following in self._following(operation):
                starts[following] = max(starts[following], start)
        for operation in reversed(self._operations):
            ends = (
                self._place_of(op) if op in self._launches else self._spans[op][1]
                for op in self._following(operation)
            )
            self._spans[operation] = starts[operation], min(ends, default=math.inf)

    # Any kernel

    def follow(self, kernel: Kernel, read: Flow) -> tuple[list[Operation], Flow]:
        """The operations that a kernel holds, and where it leaves the data that it reads."""
        if kernel.is_product:
            if (product := self._matches[kernel]) is None:
                return [], read
            written = Flow(self._place_of(product), frozenset([product]))
            # A product that Inductor generates can take in the operations after it.
            epilogue, written = self._follow_fused(kernel, written) if kernel.is_generated else ([], written)
            return [product, *epilogue], written
        # Attention can be several products, with more of its own work between them.
        fed = {self._matches.get(reader) for reader in kernel.readers()}
        if inner := [op for op in read.makers if op in fed and "attention" in op.function]:
            return inner, read
        return self._follow_fused(kernel, read)

    def _follow_fused(self, kernel: Kernel, read: Flow) -> tuple[list[Operation], Flow]:
        reached = {op for op in read.makers if self._is_due(op, read.place)}
        stack = [op for maker in read.makers for op in self._following(maker)]
        stack += [op for op in self._sources if op.fits(kernel.words)]
        while stack:
            operation = stack.pop()
            if operation in reached or not self._is_due(operation, read.place):
                continue
            if operation in self._launches:
                reached.add(operation)
            elif operation.weight <= Weight.ARITHMETIC or self._may_hold(kernel, operation):
                reached.add(operation)
                stack += self._following(operation)
        held = [op for op in reached if self._may_hold(kernel, op)]
        return held, Flow(read.place, frozenset(reached) or read.makers)

    def _is_due(self, operation: Operation, place: float) -> bool:
        start, end = self._spans.get(operation, (math.inf, math.inf))
        return start <= place < end

    def _may_hold(self, kernel: Kernel, operation: Operation) -> bool:
        if operation in self._launches:
            return not kernel.is_product and "softmax" in kernel.words and "attention" in operation.function
        if operation.words in self._unnamed:
            return not _ONLY_COPIES.fullmatch(kernel.words)
        return operation.fits(kernel.words)
