"""A record's rows as plain dicts."""

from collections.abc import Iterator, Sequence
from typing import Any

from .. import _checks as check
from .._record.model import MAIN_PHASE, PHASES, TREES, Record, Tree, is_additive
from .limits import loads
from .loaders import all_workers
from .metrics import Metrics

_COUNTERS = ("flops", "cpu_alloc_bytes", "cpu_free_bytes", "cuda_alloc_bytes", "cuda_free_bytes")
# Columns that only the analysis reads.
_INTERNAL = ("idle_ns", "syncs", "self_cuda_std_ns", "self_operators", "self_arithmetic_ns")


def all_rows(record: Record) -> list[dict[str, Any]]:
    """Every row has the same keys: the released ones, then those of any other column in the record."""
    columns = [shown_columns(tree) | _against_limits(record, tree) for tree in record.trees]
    if any("fused" in tree.columns or any(row.class_source for row in tree.rows) for tree in record.trees):
        columns = [shown | _about_modules(tree) for tree, shown in zip(record.trees, columns, strict=True)]
    absent = dict.fromkeys(name for shown in columns for name in shown)
    return [row for pair in zip(record.trees, columns, strict=True) for row in _rows(*pair, absent)]


def _about_modules(tree: Tree) -> dict[str, Sequence[Any]]:
    sources = [None if row.module is None else row.class_source or row.source for row in tree.rows]
    return {"fused": list(map(bool, tree.column("fused"))), "class_source": sources}


def _against_limits(record: Record, tree: Tree) -> dict[str, Sequence[Any]]:
    if "self_limit_ns" not in tree.columns:
        return {}
    is_gpu_bound, shares, bounds = Metrics(record).is_gpu_bound, [], []
    for load, cpu_ns, cuda_ns in zip(loads(tree, own=False), tree.cpu_ns, tree.cuda_ns, strict=True):
        cpu_ms, cuda_ms = tree.ms(cpu_ns), None if cuda_ns is None else tree.ms(cuda_ns)
        shares.append(load.limit_pct(cuda_ms if record.device else cpu_ms))
        bounds.append(load.bound(cpu_ms, cuda_ms, is_gpu_bound=is_gpu_bound))
    return {"limit_pct": shares, "bound": bounds}


def row_identity(tree: Tree, index: int) -> dict[str, Any]:
    """The keys that say which row is meant, in a finding too."""
    names = ("kind", "module", "class_name", "source", "direction")
    about = {name: getattr(tree.rows[index], name) for name in names}
    return {"phase": tree.phase, "tree": tree.tree, "path": tree.paths[index], **about}


def _rows(
    tree: Tree, columns: dict[str, Sequence[float | None]], absent: dict[str, None]
) -> Iterator[dict[str, Any]]:
    for index, row in enumerate(tree.rows):
        op, path, cuda_ns = row.op, tree.paths[index], tree.cuda_ns[index]
        values = absent | {name: column[index] for name, column in columns.items()}
        flops, busy_ns = values.get("flops"), cuda_ns if tree.gpu_steps else tree.cpu_ns[index]
        released = {
            **row_identity(tree, index),
            "steps": tree.steps,
            "calls": row.calls,
            "cpu_ms": tree.ms(tree.cpu_ns[index]),
            "self_cpu_ms": tree.ms(row.self_ns),
            "cuda_ms": None if cuda_ns is None else tree.ms(cuda_ns),
            "self_cuda_ms": values.get("self_cuda_ms"),
            "min_ms": ms(row.min_ns),
            "max_ms": ms(row.max_ns),
            "cpu_std_ms": ms(row.std_ns),
            "cuda_std_ms": values.get("cuda_std_ms"),
            **{f"p{p}_ms": ms(tree.percentiles.get(f"p{p}")) if not index else None for p in (50, 95, 99)},
            "compiled": row.compiled,
            "left_bytes": values.get("left_bytes"),
            "op": op and op.name,
            "thread": op.thread if op else path[0] if tree.tree == "thread" else None,
            "shapes": op and op.shapes,
            "stack": op and op.stack,
            **{key: values.get(key) for name in _COUNTERS for key in (name, f"self_{name}")},
            "flops_per_s": flops * tree.steps / busy_ns * 1e9 if flops and busy_ns else None,
        }
        yield released | {name: value for name, value in values.items() if name not in released}


def shown_columns(tree: Tree) -> dict[str, Sequence[float | None]]:
    """Columns as users see them: `self_X` gives `X` and `self_X` per step, and `_ns` becomes `_ms`."""
    shown: dict[str, Sequence[float | None]] = {}
    for name, values in tree.columns.items():
        if name in _INTERNAL:
            continue
        key, unit = (name[:-2] + "ms", 1e6) if name.endswith("_ns") else (name, 1)
        if is_additive(name):
            for title, amounts in ((key.removeprefix("self_"), tree.totals(name)), (key, values)):
                shown[title] = [None if amount is None else amount / tree.steps / unit for amount in amounts]
        else:
            shown[key] = values if key == name else list(map(ms, values))
    return shown


def ms(ns: int | None) -> float | None:
    return None if ns is None else ns / 1e6


def pick_tree(record: Record, phase: str | None = None, tree: str | None = None) -> Tree | None:
    """The tree asked for; by default the most detailed one of the main phase."""
    if phase is not None:
        check.choice("phase", phase, PHASES)
    if tree is not None:
        check.choice("tree", tree, dict.fromkeys((*TREES, *(stored.tree for stored in record.trees))))
    if tree == "worker":
        return all_workers(record, phase or MAIN_PHASE.get(record.stage, "train"))
    names = [tree] if tree else ["ops", "sampled", "steps"]
    return next(filter(None, (record.find(phase or record.phase, name) for name in names)), None)
