"""The rule for a kernel that is fused from several modules."""

from collections import Counter

from .operations import Call, Operation, Weight
from .wrapper import Kernel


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
    # Such as the softmax of attention, or a product small enough to be a sum.
    return Weight.REDUCTION if operation.fits(kernel.words) else Weight.PART
