"""Trees for display: the call tree as recorded, and the module tree that groups its rows by module."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from .._record.model import Row, Tree


class Times(Struct, gc=False):
    """Milliseconds per step on one clock."""

    total: float = 0.0
    own: float = 0.0
    forward: float = 0.0
    backward: float = 0.0

    def add(self, other: "Times", *, own: bool) -> None:
        self.total += other.total
        self.forward += other.forward
        self.backward += other.backward
        self.own += other.own if own else 0.0


class Item(Struct):
    name: str
    row: Row | None
    cpu: Times
    calls: float = 0.0  # per step
    cuda: Times | None = None
    own_cuda_absent: bool = False
    left_bytes: int | None = None
    index: int = -1
    children: list["Item"] = []

    def lead(self, on_gpu: bool) -> Times:
        return (self.cuda or Times()) if on_gpu else self.cpu

    def matches(self, patterns: Sequence[str]) -> bool:
        row = self.row
        names = (self.name, row.module, row.class_name, row.op and row.op.name) if row else (self.name,)
        return any(name and (name == p or fnmatchcase(name, p)) for name in names for p in patterns)


def call_items(tree: Tree) -> list[Item]:
    items: list[Item] = []
    roots: list[Item] = []
    for index, row in enumerate(tree.rows):
        cpu = Times(tree.ms(tree.cpu_ns[index]), tree.ms(row.self_ns))
        item = Item(row.name, row, cpu, row.calls / tree.steps, index=index)
        if (cuda_ns := tree.cuda_ns[index]) is not None:
            own_ns = tree.self_cuda_ns[index]
            item.cuda, item.own_cuda_absent = Times(tree.ms(cuda_ns), tree.ms(own_ns or 0)), own_ns is None
        items.append(item)
        (items[row.parent].children if row.parent >= 0 else roots).append(item)
    return roots


def module_items(tree: Tree, model: str | None, *, hook_is_root: bool) -> list[Item]:
    """Each module once, under the module that holds it, with the regions inside it.

    With `hook_is_root`, the step hook's and the backward pass's own time are the model's.
    """
    on_gpu, per_step = bool(tree.gpu_steps), 1 / tree.steps / 1e6
    items: dict[tuple[str, ...], Item] = {}
    links: list[tuple[Item, Item]] = []
    roots: list[Item] = []

    def make_item(key: tuple[str, ...], *, is_root: bool) -> Item:
        """Keys are a module's name, then the names of regions. Missing holders are made on the way."""
        missing = []
        while key not in items:
            missing.append(key)
            if is_root or key == ("",):
                break
            key = key[:-1] if len(key) > 1 else (key[0].rpartition(".")[0],)
        holder = items.get(key)
        for new in reversed(missing):
            name = new[-1] if len(new) > 1 else new[0].rpartition(".")[2] or model or "model"
            item = items[new] = Item(
                name, None, Times(), cuda=Times() if on_gpu else None, own_cuda_absent=on_gpu
            )
            if holder:
                holder.children.append(item)
                links.append((holder, item))
            else:
                roots.append(item)
            holder = item
        assert holder is not None
        return holder

    keys: list[tuple[str, ...] | None] = []
    for row, cuda_ns, left_bytes in zip(tree.rows, tree.self_cuda_ns, tree.column("left_bytes"), strict=True):
        key = above = keys[row.parent] if row.parent >= 0 else None
        if row.module is not None:
            key = (row.module,)
        elif hook_is_root and (row.kind == "backward" or (row.kind == "hook" and row.part == "forward")):
            key = ("",)
        elif row.kind == "region" and above is not None:
            key = (*above, row.name)
        elif row.kind not in ("recompute", "op", "overflow"):
            key = None
        keys.append(key)
        if key is None:
            continue
        is_own_row = key != above and row.kind != "backward"
        item = items.get(key) or make_item(key, is_root=not (hook_is_root or above or "." in key[0]))
        if is_own_row and item.row is None:
            item.row = row
        backward = row.direction == "backward"
        _add_own(item.cpu, row.self_ns * per_step, backward)
        if item.cuda and cuda_ns is not None:
            _add_own(item.cuda, cuda_ns * per_step, backward)
            item.own_cuda_absent = False
        if is_own_row and not backward:
            item.calls += row.calls / tree.steps
            if left_bytes is not None:
                item.left_bytes = (item.left_bytes or 0) + left_bytes
    for holder, item in reversed(links):
        holder.cpu.add(item.cpu, own=False)
        if holder.cuda and item.cuda:
            holder.cuda.add(item.cuda, own=False)
    for item in items.values():
        if item.own_cuda_absent and item.cuda and not item.cuda.total:
            item.cuda = None
    return roots


def _add_own(times: Times, ms: float, backward: bool) -> None:
    times.own += ms
    times.total += ms
    if backward:
        times.backward += ms
    else:
        times.forward += ms


def every(items: Sequence[Item]) -> Iterator[Item]:
    stack = list(reversed(items))
    while stack:
        yield (item := stack.pop())
        stack += reversed(item.children)


def outermost(items: Sequence[Item], patterns: Sequence[str]) -> list[Item]:
    found, stack = [], list(reversed(items))
    while stack:
        item = stack.pop()
        if item.matches(patterns):
            found.append(item)
        else:
            stack += reversed(item.children)
    return found


def filtered(items: Sequence[Item], allow: Sequence[str] | None, block: Sequence[str] | None) -> list[Item]:
    """Drops rows in place. Those that stay keep their true times."""
    holder = Item("", None, Times(), children=list(items))
    if block:
        for item in every([holder]):
            item.children = [child for child in item.children if not child.matches(block)]
    if allow is not None:
        inside = {id(item) for item in every(outermost(holder.children, allow))}
        for item in reversed(list(every([holder]))):
            if id(item) not in inside:
                item.children = [child for child in item.children if id(child) in inside or child.children]
    return holder.children


def sort_key(sort_by: str, on_gpu: bool) -> Callable[[Item], float]:
    keys: dict[str, Callable[[Item], float]] = {
        "total": lambda item: -item.lead(on_gpu).total,
        "self": lambda item: -item.lead(on_gpu).own,
        "calls": lambda item: -item.calls,
        "min": lambda item: -((item.row and item.row.min_ns) or 0),
        "max": lambda item: -((item.row and item.row.max_ns) or 0),
        "mean": lambda item: -item.lead(on_gpu).total / (item.calls or 1),
    }
    return keys.get(sort_by, lambda item: 0.0)


def fold(siblings: Sequence[Item], on_gpu: bool) -> list[Item]:
    """Siblings of one class and of similar times become one row. An outlier, on any clock, stays."""
    classes: dict[str, list[Item]] = {}
    for item in siblings:
        if item.row and item.row.module and item.row.class_name and item.calls:
            classes.setdefault(item.row.class_name, []).append(item)
    replaced: dict[int, Item | None] = {}
    for members in classes.values():
        if len(members) >= 3 and len(similar := _similar(members, on_gpu)) >= 3:
            replaced.update(dict.fromkeys(map(id, similar)))
            replaced[id(similar[0])] = summed(similar, keep_children=True)
    return [kept for item in siblings if (kept := replaced.get(id(item), item))]


def _similar(members: list[Item], on_gpu: bool) -> list[Item]:
    similar = members
    for clock in {False, on_gpu}:
        slack = 0.25 * statistics.median(item.lead(clock).total for item in members)
        for part in ("forward", "backward"):
            middle = statistics.median(getattr(item.lead(clock), part) for item in members)
            # Host times of a GPU job are noisy, so only a gross outlier counts there.
            bound = (0.5 * middle + slack) * (1 if clock == on_gpu else 6)
            similar = [item for item in similar if abs(getattr(item.lead(clock), part) - middle) <= bound]
    return similar


def summed(members: Sequence[Item], *, keep_children: bool) -> Item:
    """One row for several. Children of the same name are summed too."""
    result = _sum_of(members)
    result.name = _listing([member.name for member in members])
    pending = [(result, members)] if keep_children else []
    for item, parts in pending:
        by_name: dict[str, list[Item]] = {}
        for part in parts:
            for child in part.children:
                by_name.setdefault(child.name, []).append(child)
        item.children = [_sum_of(group) for group in by_name.values()]
        pending += zip(item.children, by_name.values(), strict=True)
    return result


def _sum_of(members: Sequence[Item]) -> Item:
    first = members[0]
    result = Item(first.name, first.row, Times(), own_cuda_absent=True, index=first.index)
    for member in members:
        result.calls += member.calls
        result.cpu.add(member.cpu, own=True)
        result.own_cuda_absent &= member.own_cuda_absent
        if member.cuda:
            result.cuda = result.cuda or Times()
            result.cuda.add(member.cuda, own=True)
        if member.left_bytes is not None:
            result.left_bytes = (result.left_bytes or 0) + member.left_bytes
    return result


def _listing(names: list[str]) -> str:
    if all(name.isascii() and name.isdigit() and len(name) < 9 for name in names):
        runs: list[list[int]] = []
        for number in sorted(map(int, names)):
            runs[-1].append(number) if runs and runs[-1][-1] == number - 1 else runs.append([number])
        names = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    shown = 1
    while shown < len(names) and len(", ".join(names[: shown + 1])) <= 24:
        shown += 1
    return ", ".join(names[:shown]) + (f", {len(names) - shown} more" if shown < len(names) else "")
