"""NVTX ranges, through NVIDIA's `nvtx` package where it exists and through torch otherwise."""

import threading
from collections.abc import Callable
from functools import cache

import torch

from .._events.active import active
from .._events.call_tree import Node
from .._events.labels import Label
from .._events.step import Step

_DEFAULT_COLOR = 0xFF5B8DB8

_Backend = tuple[Callable[[str, int], object], Callable[[], object]]


@cache
def _backend() -> _Backend:
    try:
        import nvtx
    except ImportError:
        if torch.cuda.is_available():
            return (lambda name, _: torch.cuda.nvtx.range_push(name)), torch.cuda.nvtx.range_pop
        return (lambda name, color: None), (lambda: None)
    return (lambda name, color: nvtx.push_range(name, color=color)), (lambda: nvtx.pop_range())


def push(name: str, color: int | None = None) -> None:
    text = name.encode("utf-8", "backslashreplace").decode().replace("\0", "\\0")
    _backend()[0](text, _DEFAULT_COLOR if color is None else color)


def pop() -> None:
    _backend()[1]()


class _Open(threading.local):
    def __init__(self) -> None:
        # Each annotation's key, and whether it has a range or was silenced.
        self.calls: list[tuple[str, bool]] = []


_standalone = _Open()


def open_standalone(label: Label) -> None:
    """An annotation's range outside any traced step."""
    if enabled := active.enabled:
        push(label.name, label.color)
    _standalone.calls.append((label.key, enabled))
    active.open_ranges += 1


def close_standalone(label: Label) -> None:
    calls = _standalone.calls
    is_open = any(key == label.key for key, _ in reversed(calls))
    while is_open:
        key, has_range = calls.pop()
        if has_range:
            pop()
        active.open_ranges -= 1
        is_open = key != label.key
    if not active.open_ranges:
        active.refresh()


def path_to(node: Node | None) -> list[Node]:
    """The rows from the root to this one."""
    path = []
    while node is not None:
        path.append(node)
        node = node.parent
    return path[::-1]


def range_name(node: Node) -> str:
    name = node.label.name
    return f"{name} {node.role}" if node.role else name


def step_name(step: Step) -> str:
    return f"step {step.index}" if step.loop == "train" else f"{step.loop} step {step.index}"
