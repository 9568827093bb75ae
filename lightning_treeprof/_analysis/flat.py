"""A tree as a flat table, with rows of the same name, class, shape, stack or thread added together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .. import _checks as check
from .._options import SORT_KEYS
from .._record.model import Record, Row, Tree
from .costs import CPU, CUDA, row_name
from .rows import ms, pick_tree

GROUPS = ("name", "class", "shape", "stack", "thread")
_DETAIL = {"shape": "shapes", "stack": "stack", "thread": "thread"}
_COLUMNS = {"calls": "calls", "share": "share", "min": "min_ms", "max": "max_ms", "memory": "peak_bytes"}
_Group = tuple[str, str, object]  # a name, a kind, and the detail that is grouped by


def flat(
    record: Record,
    group_by: str,
    sort_by: str,
    limit: int | None,
    top_level: bool,
    total: bool,
    phase: str | None = None,
    tree: str | None = None,
    clock: str | None = None,
) -> list[dict[str, Any]]:
    check.choice("group_by", group_by, GROUPS)
    check.choice("sort_by", sort_by, (*SORT_KEYS, "share"))
    clock = None if clock is None else check.choice("clock", clock, (CPU, CUDA))
    limit = None if limit is None else check.integer("limit", limit, 0)
    if sort_by == "memory" and tree is None and record.find(phase or record.phase, "sampled"):
        tree = "sampled"
    if (chosen := pick_tree(record, phase, tree)) is None:
        return []
    on_gpu = clock == CUDA or (clock is None and chosen.gpu_steps > 0)
    trees = [chosen]
    if group_by == "thread" and tree is None:
        trees += filter(None, [record.find(chosen.phase, "thread")])
    prefix, whole_ns = ("cuda_", chosen.cuda_ns[0]) if on_gpu else ("", chosen.total_ns)
    entries = [entry for t in trees for entry in _entries(t, group_by, check.flag("top_level", top_level))]
    for entry in entries:
        total_ms = entry[f"{prefix}total_ms"]
        entry["share"] = total_ms * 1e6 / whole_ns if total_ms is not None and whole_ns else None
    if sort_by != "first":
        column = _COLUMNS.get(sort_by)
        entries.sort(key=lambda entry: -(entry.get(column or f"{prefix}{sort_by}_ms") or 0))
    entries = entries[:limit]
    if check.flag("total", total):
        sums = _figures(chosen.steps, chosen.total_ns, chosen.total_ns, chosen.cuda_ns[0], chosen.cuda_ns[0])
        sums |= _memory(chosen, chosen.totals("self_peak_bytes")[0])
        entries.append(_label(group_by, "[total]", None, None) | sums | {"share": 1.0 if whole_ns else None})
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


def _entries(tree: Tree, group_by: str, top_level: bool) -> Iterator[dict[str, Any]]:
    members: dict[_Group, list[int]] = {}
    outermost: dict[_Group, list[int]] = {}
    around: list[tuple[_Group, ...]] = []
    for index, row in enumerate(tree.rows):
        above = around[row.parent] if row.parent >= 0 else ()
        is_wanted = row.parent >= 0 and (not top_level or _is_top_level(tree, row))
        group = _group(tree, index, group_by) if is_wanted else None
        around.append((*above, group) if group else above)
        if group:
            members.setdefault(group, []).append(index)
            # A row inside another of its group is in that one's total already. Operators count each
            # call's whole time all the same, as in torch's tables.
            outermost.setdefault(group, []).extend([index] if row.op or group not in above else [])
    held = tree.totals("self_peak_bytes")
    for group, indices in members.items():
        rows = [tree.rows[index] for index in indices]
        figures = _figures(
            sum(row.calls for row in rows),
            sum(tree.cpu_ns[index] for index in outermost[group]),
            sum(row.self_ns for row in rows),
            _sum(tree.cuda_ns[index] for index in outermost[group]),
            _sum(tree.self_cuda_ns[index] for index in indices),
            [ns for row in rows for ns in (row.min_ns, row.max_ns) if ns is not None],
        )
        yield _label(group_by, *group) | figures | _memory(tree, _sum(held[i] for i in outermost[group]))


def _memory(tree: Tree, amount: int | None) -> dict[str, float | None]:
    """Only a tree that has the column gains the key."""
    is_measured = "self_peak_bytes" in tree.columns
    return {"peak_bytes": None if amount is None else amount / tree.steps} if is_measured else {}


def _sum(amounts: Iterable[int | None]) -> int | None:
    measured = [amount for amount in amounts if amount is not None]
    return sum(measured) if measured else None


def _label(group_by: str, name: str, kind: str | None, detail: object) -> dict[str, Any]:
    return {"name": name, "kind": kind, **({_DETAIL[group_by]: detail} if group_by in _DETAIL else {})}


def _figures(
    calls: int, ns: int, self_ns: int, cuda: int | None, self_cuda: int | None, extremes: Sequence[int] = ()
) -> dict[str, Any]:
    return {
        "calls": calls,
        "total_ms": ms(ns),
        "self_ms": ms(self_ns),
        "min_ms": ms(min(extremes, default=None)),
        "max_ms": ms(max(extremes, default=None)),
        "mean_ms": ns / calls / 1e6 if calls else None,
        "cuda_total_ms": ms(cuda),
        "cuda_self_ms": ms(self_cuda),
        "cuda_mean_ms": cuda / calls / 1e6 if calls and cuda is not None else None,
    }


def _is_top_level(tree: Tree, row: Row) -> bool:
    above = tree.rows[row.parent]
    return (row.op is not None and above.op is None) if tree.tree == "ops" else above.parent < 0


def _group(tree: Tree, index: int, group_by: str) -> _Group | None:
    row = tree.rows[index]
    kind = "module" if row.module is not None else row.kind
    if group_by == "class":
        return (row.class_name, kind, None) if row.class_name and kind == "module" else None
    name, detail = row.op.name if row.op else row.module or row.name, None
    if group_by == "thread":
        detail = row.op.thread if row.op else tree.paths[index][0] if tree.tree == "thread" else "main"
    elif row.op and group_by != "name":
        return name, kind, getattr(row.op, _DETAIL[group_by])
    return name, kind, detail
