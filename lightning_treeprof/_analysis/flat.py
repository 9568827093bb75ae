"""A tree as a flat table, with rows of the same name, class, shape, stack or thread added together."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from .. import _checks as check
from .._options import SORT_KEYS
from .._record.model import PHASES, Record, Row, Tree
from .costs import row_name
from .rows import ms, pick_tree

GROUPS = ("name", "class", "shape", "stack", "thread")
TREES = ("steps", "sampled", "ops", "thread")
_DETAIL = {"shape": "shapes", "stack": "stack", "thread": "thread"}


def check_tree(phase: str | None, tree: str | None, clock: str | None) -> None:
    for name, value, choices in (
        ("phase", phase, PHASES),
        ("tree", tree, TREES),
        ("clock", clock, ("cpu", "cuda")),
    ):
        if value is not None:
            check.choice(name, value, choices)


def flat(
    record: Record,
    *,
    group_by: str,
    sort_by: str,
    limit: int | None,
    top_level: bool,
    total: bool,
    phase: str | None,
    tree: str | None,
    clock: str | None,
) -> list[dict[str, Any]]:
    check.choice("group_by", group_by, GROUPS)
    check.choice("sort_by", sort_by, (*SORT_KEYS, "share"))
    check_tree(phase, tree, clock)
    limit = None if limit is None else check.integer("limit", limit, 0)
    chosen = pick_tree(record, phase, tree)
    if chosen is None:
        return []
    on_gpu = clock == "cuda" or (clock is None and chosen.gpu_steps > 0)
    trees = [chosen]
    if group_by == "thread" and tree is None:
        trees += filter(None, [record.find(chosen.phase, "thread")])
    whole_ns = (chosen.cuda_ns[0] if on_gpu else chosen.total_ns) or None
    entries = [entry for t in trees for entry in _entries(t, group_by, check.flag("top_level", top_level))]
    prefix = "cuda_" if on_gpu else ""
    for entry in entries:
        lead = entry[f"{prefix}total_ms"]
        entry["share"] = None if lead is None or whole_ns is None else lead * 1e6 / whole_ns
    if sort_by != "first":
        column = {"calls": "calls", "share": "share", "min": "min_ms", "max": "max_ms"}.get(sort_by)
        entries.sort(key=lambda entry: -(entry[column or f"{prefix}{sort_by}_ms"] or 0))
    entries = entries[:limit]
    if check.flag("total", total):
        grand = _Group("[total]", None, None)
        grand.calls = chosen.steps
        grand.total_ns = grand.self_ns = chosen.total_ns
        grand.cuda_ns = grand.self_cuda_ns = chosen.cuda_ns[0]
        entries.append({**grand.entry(group_by), "share": 1.0 if whole_ns else None})
    return entries


def costliest_operators(tree: Tree) -> list[tuple[str, str, float, float]]:
    """Each operator's name, the row with most of it, and its own milliseconds and calls a step.

    On a GPU, an operator's own time is that of the kernels that it launched itself.
    """
    owners: list[str] = []
    times: defaultdict[str, Counter[str]] = defaultdict(Counter)
    calls: Counter[str] = Counter()
    for index, row in enumerate(tree.rows):
        owners.append(owners[row.parent] if row.op and row.parent >= 0 else row_name(tree, index))
        if row.op:
            launcher = tree.rows[row.parent].op if row.op.kernel else None
            ns = (tree.self_cuda_ns[index] or 0) if tree.gpu_steps else row.self_ns
            times[(launcher or row.op).name][owners[-1]] += ns
            calls[row.op.name] += row.calls
    found = [
        (name, places.most_common(1)[0][0], tree.ms(places.total()), calls[name] / tree.steps)
        for name, places in times.items()
        if places.total()
    ]
    return sorted(found, key=lambda entry: -entry[2])


class _Group:
    def __init__(self, name: str, kind: str | None, detail: object) -> None:
        self.name, self.kind, self.detail = name, kind, detail
        self.calls = self.total_ns = self.self_ns = self.open = 0
        self.cuda_ns: int | None = None
        self.self_cuda_ns: int | None = None
        self.min_ns: int | None = None
        self.max_ns: int | None = None

    def add(self, tree: Tree, index: int) -> None:
        row = tree.rows[index]
        self.calls += row.calls
        self.self_ns += row.self_ns
        if (own := tree.self_cuda_ns[index]) is not None:
            self.self_cuda_ns = (self.self_cuda_ns or 0) + own
        if row.min_ns is not None and row.max_ns is not None:
            self.min_ns = row.min_ns if self.min_ns is None else min(self.min_ns, row.min_ns)
            self.max_ns = max(self.max_ns or 0, row.max_ns)
        # A row inside another of its group is in that one's total already. Operators count each
        # call's whole time all the same, as in torch's tables.
        if not self.open or row.op:
            self.total_ns += tree.cpu_ns[index]
            if (cuda := tree.cuda_ns[index]) is not None:
                self.cuda_ns = (self.cuda_ns or 0) + cuda

    def entry(self, group_by: str) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            **({_DETAIL[group_by]: self.detail} if group_by in _DETAIL else {}),
            "calls": self.calls,
            "total_ms": ms(self.total_ns),
            "self_ms": ms(self.self_ns),
            "min_ms": ms(self.min_ns),
            "max_ms": ms(self.max_ns),
            "mean_ms": self._mean_ms(self.total_ns),
            "cuda_total_ms": ms(self.cuda_ns),
            "cuda_self_ms": ms(self.self_cuda_ns),
            "cuda_mean_ms": self._mean_ms(self.cuda_ns),
        }

    def _mean_ms(self, ns: int | None) -> float | None:
        return ns / self.calls / 1e6 if self.calls and ns is not None else None


def _entries(tree: Tree, group_by: str, top_level: bool) -> Iterator[dict[str, Any]]:
    groups: dict[Hashable, _Group] = {}
    ancestors: list[tuple[int, _Group | None]] = []
    for index, row in enumerate(tree.rows):
        while ancestors and ancestors[-1][0] != row.parent:
            if (left := ancestors.pop()[1]) is not None:
                left.open -= 1
        group = None
        key = _key(tree, index, group_by) if row.parent >= 0 else None
        if key is not None and (not top_level or _is_top_level(tree, row)):
            group = groups.get(key) or groups.setdefault(key, _Group(*key))
            group.add(tree, index)
            group.open += 1
        ancestors.append((index, group))
    return (group.entry(group_by) for group in groups.values())


def _is_top_level(tree: Tree, row: Row) -> bool:
    above = tree.rows[row.parent]
    return (row.op is not None and above.op is None) if tree.tree == "ops" else above.parent < 0


def _key(tree: Tree, index: int, group_by: str) -> tuple[str, str, object] | None:
    row = tree.rows[index]
    kind = "module" if row.module is not None else row.kind
    if group_by == "class":
        return (row.class_name, kind, None) if row.class_name and row.module is not None else None
    name, detail = row.op.name if row.op else row.module or row.name, None
    if group_by == "thread":
        detail = row.op.thread if row.op else tree.paths[index][0] if tree.tree == "thread" else "main"
    elif row.op and group_by != "name":
        return name, kind, getattr(row.op, _DETAIL[group_by])
    return name, kind, detail
