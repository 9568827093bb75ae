"""A record's rows as plain dicts."""

from collections.abc import Iterator
from typing import Any

from .._record.model import Counters, Record, Tree

_COUNTERS = ("flops", "cpu_alloc_bytes", "cpu_free_bytes", "cuda_alloc_bytes", "cuda_free_bytes")
_NO_COUNTERS = Counters(None, None, None, None, None)


def all_rows(record: Record) -> list[dict[str, Any]]:
    return [row for tree in record.trees for row in tree_rows(tree)]


def tree_rows(tree: Tree) -> Iterator[dict[str, Any]]:
    counters = counter_columns(tree)
    for index, row in enumerate(tree.rows):
        gpu, op = row.gpu, row.op
        cuda_ns, self_cuda_ns = tree.cuda_ns[index], tree.self_cuda_ns[index]
        counted = {name: column[index] for name, column in counters.items()}
        busy_ns = cuda_ns if tree.gpu_steps else tree.cpu_ns[index]
        flops = counted["flops"]
        yield {
            "phase": tree.phase,
            "tree": tree.tree,
            "path": tree.paths[index],
            "kind": row.kind,
            "module": row.module,
            "class_name": row.class_name,
            "source": row.source,
            "direction": row.direction,
            "steps": tree.steps,
            "calls": row.calls,
            "cpu_ms": tree.ms(tree.cpu_ns[index]),
            "self_cpu_ms": tree.ms(row.self_ns),
            "cuda_ms": None if cuda_ns is None else tree.ms(cuda_ns),
            "self_cuda_ms": None if self_cuda_ns is None else tree.ms(self_cuda_ns),
            "min_ms": ms(row.min_ns),
            "max_ms": ms(row.max_ns),
            "cpu_std_ms": ms(row.std_ns),
            "cuda_std_ms": ms(gpu.std_ns) if gpu else None,
            **{f"p{p}_ms": ms(tree.percentiles.get(f"p{p}")) if not index else None for p in (50, 95, 99)},
            "compiled": row.compiled,
            "left_bytes": row.left_bytes,
            "op": op and op.name,
            "thread": op.thread if op else tree.paths[index][0] if tree.tree == "thread" else None,
            "shapes": op and op.shapes,
            "stack": op and op.stack,
            **counted,
            "flops_per_s": flops * tree.steps / busy_ns * 1e9 if flops and busy_ns else None,
        }


def counter_columns(tree: Tree) -> dict[str, list[float | None]]:
    """Each counter per step, in total and for the row itself; None where it was not counted."""
    columns: dict[str, list[float | None]] = {}
    values = zip(*(row.counters or _NO_COUNTERS for row in tree.rows), strict=True)
    for name, own in zip(_COUNTERS, values, strict=True):
        if own[0] is None:
            columns[name] = columns[f"self_{name}"] = [None] * len(own)
        else:
            columns[name] = [amount / tree.steps for amount in tree.add_up([amount or 0 for amount in own])]
            columns[f"self_{name}"] = [(amount or 0) / tree.steps for amount in own]
    return columns


def ms(ns: int | None) -> float | None:
    return None if ns is None else ns / 1e6


def pick_tree(record: Record, phase: str | None = None, tree: str | None = None) -> Tree | None:
    """The tree asked for; by default the most detailed one of the main phase."""
    names = [tree] if tree else ["ops", "sampled", "steps"]
    found = (record.find(phase or record.phase, name) for name in names)
    return next(filter(None, found), None)


def module_tree(record: Record) -> Tree | None:
    """The main phase's sampled tree, or else the latest from an earlier epoch."""
    return record.find(record.phase, "sampled") or record.latest
