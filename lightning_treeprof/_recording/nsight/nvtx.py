"""NVTX ranges, through NVIDIA's `nvtx` package where it exists and through torch otherwise."""

import threading
from collections.abc import Callable
from functools import cache

import torch

from ..detail import Listener
from ..nodes import Label, Node
from ..switchboard import board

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
        self.keys: list[str] = []


_standalone = _Open()


def open_standalone(label: Label) -> None:
    """An annotation's range outside any traced step."""
    push(label.name, label.color)
    _standalone.keys.append(label.key)
    board.open_ranges += 1


def close_standalone(label: Label) -> None:
    keys = _standalone.keys
    while label.key in keys:
        pop()
        board.open_ranges -= 1
        if keys.pop() == label.key:
            break
    if not board.open_ranges:
        board.refresh()


def range_name(node: Node) -> str:
    name = node.label.name
    return f"{name} {node.role}" if node.role else name


class StepRanges(Listener):
    """Keeps each thread's open ranges equal to the path of the row that owns the time."""

    def __init__(self, title: str) -> None:
        self._thread = threading.get_ident()
        self._open: dict[int, list[Node]] = {}
        push(title)

    def moved(self, node: Node) -> None:
        thread = threading.get_ident()
        opened = self._open.setdefault(thread, [])
        # An autograd thread shows only what lies inside the pass; the training thread has the rest.
        is_main = thread == self._thread
        wanted = []
        above: Node | None = node
        while above is not None and above.parent is not None and (is_main or _is_inside_pass(above)):
            if _has_range(above):
                while opened and opened[-1].depth > above.depth:
                    opened.pop()
                    pop()
                if opened and opened[-1] is above:
                    break
                wanted.append(above)
            above = above.parent
        while opened and opened[-1] is not above:
            opened.pop()
            pop()
        for new in reversed(wanted):
            push(range_name(new), new.label.color)
            opened.append(new)

    def close_here(self) -> None:
        for _ in self._open.pop(threading.get_ident(), ()):
            pop()

    def end(self) -> None:
        self.close_here()
        pop()

    @property
    def open_elsewhere(self) -> bool:
        """Whether an autograd thread has ranges left, as it does after an error in backward."""
        return any(self._open.values())


def _is_inside_pass(node: Node) -> bool:
    return node.direction == "backward" and node.label.kind not in ("backward", "comm")


def _has_range(node: Node) -> bool:
    """A ModuleList is never called, and would only open and close around each of its children."""
    return node.label.class_name not in ("ModuleList", "ModuleDict") or node.label.kind != "module"
