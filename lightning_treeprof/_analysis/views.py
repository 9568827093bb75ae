"""Trees for display: the call tree as recorded, and the module tree that groups its rows by module."""

import re
import statistics
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from operator import attrgetter

from msgspec import Struct

from .._record.model import Row, Tree
from .limits import Load, loads

# A difference in memory that does not keep a row from folding with its siblings.
_SMALL_BYTES = 1e6


class Times(Struct, gc=False):
    """Milliseconds per step on one clock."""

    total: float = 0.0
    own: float | None = None  # None if it was not measured
    forward: float = 0.0
    backward: float = 0.0

    @property
    def is_measured(self) -> bool:
        return self.own is not None or bool(self.total)

    def add(self, other: "Times", *, own: bool) -> None:
        self.total += other.total
        self.forward += other.forward
        self.backward += other.backward
        if own and other.own is not None:
            self.own = (self.own or 0.0) + other.own


class Item(Struct):
    """A row as it is shown. It may stand for several of a tree's rows."""

    name: str
    row: Row | None
    cpu: Times
    cuda: Times | None = None  # None throughout a tree that has no GPU times
    calls: float = 0.0  # per step
    left_bytes: int | None = None
    load: Load = Load()
    peak_bytes: float | None = None  # with its children's
    index: int = -1
    is_fused: bool = False  # shares a compiled kernel with another module
    is_rest: bool = False  # stands for the siblings that are too small to show
    children: list["Item"] = []

    @property
    def times(self) -> Times:
        """On the clock that the tree is sorted and cut by."""
        return self.cuda or self.cpu

    def add(self, other: "Item", *, own: bool) -> None:
        """A child adds to the totals only. With `own`, the other is a row that this one stands for."""
        self.cpu.add(other.cpu, own=own)
        self.load += other.load
        if self.cuda and other.cuda:
            self.cuda.add(other.cuda, own=own)
        if other.peak_bytes is not None:
            self.peak_bytes = (self.peak_bytes or 0) + other.peak_bytes
        if own:
            self.calls += other.calls
            self.is_fused |= other.is_fused
            if other.left_bytes is not None:
                self.left_bytes = (self.left_bytes or 0) + other.left_bytes

    def matches(self, patterns: Sequence[str]) -> bool:
        row = self.row
        names = (self.name, row.module, row.class_name, row.op and row.op.name) if row else (self.name,)
        return any(name and (name == p or fnmatchcase(name, p)) for name in names for p in patterns)


def _per_step(tree: Tree, sums: Sequence[int | None]) -> list[float | None]:
    return [None if amount is None else amount / tree.steps for amount in sums]


def call_items(tree: Tree) -> list[Item]:
    items: list[Item] = []
    roots: list[Item] = []
    held, fused = _per_step(tree, tree.totals("self_peak_bytes")), tree.column("fused")
    for index, (row, own_ns) in enumerate(zip(tree.rows, tree.self_cuda_ns, strict=True)):
        cpu, cuda = Times(tree.ms(tree.cpu_ns[index]), tree.ms(row.self_ns)), None
        if tree.gpu_steps:
            cuda = Times(tree.ms(tree.cuda_ns[index] or 0), None if own_ns is None else tree.ms(own_ns))
        items.append(
            Item(row.name, row, cpu, cuda, row.calls / tree.steps, peak_bytes=held[index], index=index)
        )
        items[-1].is_fused = bool(fused[index])
        (items[row.parent].children if row.parent >= 0 else roots).append(items[-1])
    return roots


def module_items(tree: Tree, model: str | None, *, hook_is_root: bool) -> list[Item]:
    """Each module once, under the module that holds it, with the regions and functions inside it.

    With `hook_is_root`, the step hook's and the backward pass's own time are the model's.
    """
    items: dict[tuple[str, ...], Item] = {}
    roots: list[Item] = []

    def make_item(key: tuple[str, ...], *, is_root: bool) -> Item:
        """Keys are a module's name, then the names of regions. Missing parents are made on the way."""
        missing = [key]
        while not is_root and key != ("",) and key not in items:
            key = key[:-1] if len(key) > 1 else (key[0].rpartition(".")[0],)
            missing.append(key)
        siblings = items[missing.pop()].children if key in items else roots
        for key in reversed(missing):
            name = key[-1] if len(key) > 1 else key[0].rpartition(".")[2] or model or "model"
            items[key] = Item(name, None, Times(), Times() if tree.gpu_steps else None)
            siblings.append(items[key])
            siblings = items[key].children
        return items[key]

    keys: list[tuple[str, ...] | None] = []
    per_step = 1 / tree.steps / 1e6
    own_loads, fused = loads(tree, own=True), tree.column("fused")
    columns = tree.self_cuda_ns, tree.column("left_bytes"), _per_step(tree, tree.column("self_peak_bytes"))
    for row, cuda_ns, left_bytes, peak_bytes in zip(tree.rows, *columns, strict=True):
        key = above = keys[row.parent] if row.parent >= 0 else None
        if row.module is not None:
            key = (row.module,)
        elif hook_is_root and (row.kind == "backward" or (row.kind == "hook" and row.part == "forward")):
            key = ("",)
        elif row.kind in ("region", "function") and above is not None:
            key = (*above, row.name)
        elif row.kind not in ("recompute", "op", "overflow"):
            key = None
        keys.append(key)
        if key is None:
            continue
        item = items.get(key) or make_item(key, is_root=not (hook_is_root or above or "." in key[0]))
        item.load += own_loads[len(keys) - 1]
        item.is_fused |= bool(fused[len(keys) - 1])
        is_backward = row.direction == "backward"
        _add_own(item.cpu, row.self_ns * per_step, is_backward)
        if item.cuda and cuda_ns is not None:
            _add_own(item.cuda, cuda_ns * per_step, is_backward)
        if peak_bytes is not None:
            item.peak_bytes = (item.peak_bytes or 0) + peak_bytes
        if key != above and row.kind != "backward":
            item.row = item.row or row
            item.calls += 0 if is_backward else row.calls / tree.steps
            if left_bytes is not None and not is_backward:
                item.left_bytes = (item.left_bytes or 0) + left_bytes
    for item in reversed(items.values()):
        for child in reversed(item.children):
            item.add(child, own=False)
    return roots


def _add_own(times: Times, ms: float, is_backward: bool) -> None:
    times.own = (times.own or 0.0) + ms
    times.total += ms
    if is_backward:
        times.backward += ms
    else:
        times.forward += ms


def _walk(items: Sequence[Item], stop_at: Sequence[str] = ()) -> Iterator[Item]:
    """Parents first, and no deeper than a row that matches `stop_at`."""
    stack = list(reversed(items))
    while stack:
        yield (item := stack.pop())
        stack += () if item.matches(stop_at) else reversed(item.children)


def outermost(items: list[Item], patterns: Sequence[str] | None) -> list[Item]:
    """The rows that match. They lose their parents, so each gets a name that says where it is."""
    if patterns is None:
        return items
    found = []
    stack = [(item, "") for item in reversed(items)]
    while stack:
        item, above = stack.pop()
        module = item.row.module if item.row else f"{above}.{item.name}".lstrip(".")
        if not item.matches(patterns):
            stack += [(child, above if module is None else module) for child in reversed(item.children)]
            continue
        item.name = module or item.name + f" in {above}" * bool(above)
        found.append(item)
    return found


def under_one_root(items: list[Item], name: str) -> Item:
    root = Item(name, None, Times(), items[0].cuda and Times(), children=items)
    for item in items:
        root.add(item, own=False)
    return root


def filtered(items: list[Item], allow: Sequence[str] | None, block: Sequence[str] | None) -> list[Item]:
    """Drops rows in place. Those that stay keep their true times."""
    top = Item("", None, Times(), children=items)
    if block:
        for item in _walk([top]):
            item.children = [child for child in item.children if not child.matches(block)]
    if allow is not None:
        for item in reversed([item for item in _walk([top], allow) if not item.matches(allow)]):
            item.children = [child for child in item.children if child.children or child.matches(allow)]
    return top.children


def fold(siblings: Sequence[Item]) -> list[Item]:
    """Siblings of one class and of similar times become one row. An outlier in time or memory stays."""
    classes: dict[str, list[Item]] = {}
    for item in siblings:
        if item.row and item.row.module and item.row.class_name and item.calls:
            classes.setdefault(item.row.class_name, []).append(item)
    replaced: dict[int, Item | None] = {}
    for members in classes.values():
        if len(members) >= 3 and len(similar := _similar(members)) >= 3:
            replaced.update(dict.fromkeys(map(id, similar)))
            replaced[id(similar[0])] = summed(similar)
    return [kept for item in siblings if (kept := replaced.get(id(item), item))]


def _similar(members: list[Item]) -> list[Item]:
    similar = members
    # Host times of a GPU job are noisy, so only a gross outlier counts there.
    for clock, tolerance in ({"cuda": 1, "cpu": 6} if members[0].cuda else {"cpu": 1}).items():
        slack = 0.25 * statistics.median(map(attrgetter(f"{clock}.total"), members))
        for ms_of in (attrgetter(f"{clock}.forward"), attrgetter(f"{clock}.backward")):
            middle = statistics.median(map(ms_of, members))
            bound = (0.5 * middle + slack) * tolerance
            similar = [item for item in similar if abs(ms_of(item) - middle) <= bound]
    middle = statistics.median(item.peak_bytes or 0 for item in members)
    return [item for item in similar if (item.peak_bytes or 0) <= 2 * middle + _SMALL_BYTES]


def summed(members: Sequence[Item], *, is_rest: bool = False) -> Item:
    """One row for several. Children of the same name are summed too, unless they will not be shown."""
    name, on_gpu = _listing([member.name for member in members]), members[0].cuda
    result = Item(name, None if is_rest else members[0].row, Times(), on_gpu and Times(), is_rest=is_rest)
    pending = [(result, members)]
    for item, parts in pending:
        by_name: dict[str, list[Item]] = {}
        for part in parts:
            item.add(part, own=True)
            for child in () if is_rest else part.children:
                by_name.setdefault(child.name, []).append(child)
        item.children = [Item(c.name, c.row, Times(), on_gpu and Times()) for c, *_ in by_name.values()]
        pending += zip(item.children, by_name.values(), strict=True)
    return result


def _listing(names: list[str]) -> str:
    """Names that differ in one number share the rest: `0-3, 5`, or `blocks.0-3.attn`."""
    parts = [re.split(r"(?<![0-9])(0|[1-9][0-9]{0,7})(?![0-9])", name) for name in names]
    columns = list(zip(*parts, strict=True)) if len(set(map(len, parts))) == 1 else []
    differing = [index for index, column in enumerate(columns) if len(set(column)) > 1]
    if len(differing) == 1 and (index := differing[0]) % 2:
        runs: list[list[int]] = []
        for number in sorted(map(int, columns[index])):
            runs[-1].append(number) if runs and runs[-1][-1] == number - 1 else runs.append([number])
        before, after = "".join(parts[0][:index]), "".join(parts[0][index + 1 :])
        spans = ([f"{run[0]}-{run[-1]}"] if len(run) > 2 else run for run in runs)
        names = [str(part) for span in spans for part in span]
        names = (
            [f"{before}{','.join(names)}{after}"] if "." in before else [before + n + after for n in names]
        )
    shown = 1
    while shown < len(names) and len(", ".join(names[: shown + 1])) <= 24:
        shown += 1
    return ", ".join(names[:shown]) + (f", {len(names) - shown} more" if shown < len(names) else "")
