"""Turns the stacks that were seen in a row into its `function` rows."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping

from ..._events.call_tree import Node, unique_name
from ..._record.model import Row
from .stacks import TORCH, Function, Origin, Stack

# The functions from a row down to the one that ran: all the user's, one call from the row's own code, or all
# a library's. The row's own code has the empty path.
Path = Stack
# Each path's own nanoseconds.
Times = Mapping[Path, float]

MAX_LEVELS = 6
_MAX_ROWS = 12
# Of the time in which the timer slows a function.
_MOST_ADDED = 0.85
# What runs in these says no more than the row does: a layer's kernel, autograd's engine, a wait for workers.
_PLAIN_FOLDERS = (f"{TORCH}nn", f"{TORCH}autograd")
_PLAIN_FUNCTIONS = ("_try_get_data", "_engine_run_backward")
_METHODS = {"module": "forward", "data": "__next__", "optimizer": "step"}


def paths_of(
    stacks: Mapping[Stack, float], around: Stack, own: Container[str] = (), *, names_loop: bool = False
) -> dict[Path, float]:
    """`around` is the stack in which the row began, and `own` tells the row's own function.

    That is its source, or for a library's function also its bare name. With `names_loop`, the library's
    functions that run around the row are named as well.
    """
    paths: dict[Path, float] = {}
    for stack, ns in stacks.items():
        path = _path(stack, around, own, names_loop)
        paths[path] = paths.get(path, 0) + ns
    return paths


def _path(stack: Stack, around: Stack, own: Container[str], names_loop: bool) -> Path:
    start = 0
    for mine, theirs in zip(stack, around, strict=False):
        if mine != theirs:
            break
        start += 1
    if own:
        start = next((n for n, f in enumerate(stack[start:], start + 1) if is_own(f, own)), start)
    inner = stack[start:]
    # Recursion folds into its first call.
    if users := tuple(dict.fromkeys(function for function in inner if function.origin is Origin.USER)):
        return users if len(users) <= MAX_LEVELS else (users[0], *users[1 - MAX_LEVELS :])
    if inner and inner[0].origin is Origin.CALL:
        return inner[:1]
    if any(function.name.endswith(_PLAIN_FUNCTIONS) for function in inner):
        return ()
    while names_loop and start and stack[start - 1].origin is Origin.LIBRARY:
        start -= 1
    return tuple(function for function in stack[start:] if not function.file.startswith(_PLAIN_FOLDERS))


def is_own(function: Function, own: Container[str]) -> bool:
    is_librarys = function.origin is not Origin.USER
    return (is_librarys and function.name.rpartition(".")[2] in own) or function.source in own


def own_function(node: Node) -> set[str]:
    """For `paths_of`. A row of these kinds stands for a method of that name."""
    method = _METHODS.get(node.label.kind) if node.direction != "backward" else None
    return set(filter(None, [node.label.class_source or node.label.source, method]))


def scaled(times: Times, factor: float) -> Times:
    return {path: ns * factor for path, ns in times.items()}


def added(first: Times, second: Times) -> Times:
    return {path: first.get(path, 0) + second.get(path, 0) for path in {**first, **second}}


def corrected(times: Times, slowed: Times, true_ns: float) -> Times:
    """Takes what the timer has added to a row's true time out of the paths that it slowed."""
    excess_ns, slowed_ns = sum(times.values()) - true_ns, sum(slowed.values())
    if excess_ns <= 0 or not slowed_ns:
        return times
    share = min(_MOST_ADDED, excess_ns / slowed_ns)
    return {path: ns - share * slowed.get(path, 0) for path, ns in times.items()}


def function_rows(
    times: Times, least_ns: float, taken_names: Iterable[str] = (), direction: str | None = None
) -> list[Row]:
    """Depth first and costliest first. A row's `parent` is an index in this list, or -1.

    A function under `least_ns` stays in its caller. Their self times add up to no more than `times`.
    """
    totals = _totals(times, least_ns)
    costliest = sorted(totals, key=lambda path: (-totals[path], len(path)))[:_MAX_ROWS]
    kept = {path: int(totals[path]) for path in costliest if totals[path] >= max(1, least_ns)}
    rows: list[Row] = []

    def add(above: Path, parent: int, names: set[str]) -> None:
        for path, ns in kept.items():
            if path[:-1] == above:
                own = max(0, ns - sum(inner_ns for inner, inner_ns in kept.items() if inner[:-1] == path))
                name, source = unique_name(path[-1].name, names), path[-1].source
                rows.append(Row(parent, name, "function", 0, own, direction=direction, source=source))
                add(path, len(rows) - 1, set())

    add((), -1, set(taken_names))
    return rows


def _totals(times: Times, least_ns: float) -> Mapping[Path, float]:
    """The user's functions nest. A library's are listed flat, and only those that hold time themselves."""
    totals: dict[Path, float] = Counter()  # type: ignore[assignment]
    levels: dict[int, dict[Path, float]] = {}
    for path, ns in times.items():
        if path and path[0].origin is Origin.LIBRARY:
            levels.setdefault(len(path), {})[path] = ns
        else:
            for depth in range(len(path)):
                totals[path[: depth + 1]] += ns
    for depth in range(max(levels, default=0), 0, -1):
        callers = levels.setdefault(depth - 1, {})
        for path, ns in levels[depth].items():
            if ns >= least_ns:
                totals[path[-1:]] += ns
            else:
                callers[path[:-1]] = callers.get(path[:-1], 0) + ns
    return totals
