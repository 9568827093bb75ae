"""The user's lines that were seen to collect garbage, empty the GPU's cache, wait for the GPU, or sort."""

from collections import Counter
from collections.abc import Iterable

from ..._record.model import SLOW_OPERATOR, CallSite
from .stacks import COLLECT, Function, Origin, Stack

_WAITS = (
    *(f"Tensor.{name}" for name in ("item", "tolist", "cpu", "nonzero")),
    "torch.nonzero",
    ".synchronize",
)
_NOTABLE = (COLLECT, ".empty_cache", *_WAITS)
_MAX_SITES = 100


def last_call(stack: Stack) -> Function | None:
    """What the user's innermost function is calling, if it is not running its own code."""
    last = next((function for function in reversed(stack) if function.origin is not Origin.LIBRARY), None)
    return last if last and last.origin is Origin.CALL else None


def waits_for_gpu(stack: Stack) -> bool:
    return (call := last_call(stack)) is not None and call.name.endswith(_WAITS)


def collects(stack: Stack) -> bool:
    return bool(stack) and stack[-1].name == COLLECT


class CallSites:
    def __init__(self) -> None:
        self.seen: dict[tuple[str, Function], CallSite] = {}

    def note(self, phase: str, row: str, stacks: Iterable[tuple[Stack, int]], epoch: int) -> None:
        times: Counter[Function] = Counter()
        for stack, ns in stacks:
            if (call := last_call(stack)) and (
                call.name.endswith(_NOTABLE) or SLOW_OPERATOR.search(call.name)
            ):
                times[call] += ns
        if times:
            new = {(phase, f): CallSite(phase, row, f.name, f.source, ns, epoch) for f, ns in times.items()}
            self.seen = dict(list((self.seen | new).items())[:_MAX_SITES])
