"""Format 1's layout where it differs from today's, and its migration."""

from typing import Any

from msgspec import Struct, structs

from . import model
from .model import SELF, UNSAMPLED, WHOLE_STEP, Float, Int, Key, Many, Op, Part

_STEP_HOOKS = ("training_step", "validation_step", "test_step", "predict_step")
_PARTS: dict[str, Part] = {
    "data": "data",
    "backward": "backward",
    "optimizer": "optimizer",
    "callback": "callbacks",
    "comm": "comm",
}


class Gpu(Struct, array_like=True):
    self_cuda_ns: Int | None
    cuda_std_ns: Int | None = None
    self_cuda_std_ns: Int | None = None
    idle_ns: Int = 0
    syncs: Int = 0


class Counters(Struct, array_like=True):
    self_flops: Int | None
    self_cpu_alloc_bytes: Int | None
    self_cpu_free_bytes: Int | None
    self_cuda_alloc_bytes: Int | None
    self_cuda_free_bytes: Int | None


class Row(Struct, array_like=True):
    parent: Int
    name: str
    kind: str
    calls: Int
    self_ns: Int
    min_ns: Int | None = None
    max_ns: Int | None = None
    std_ns: Int | None = None
    self_std_ns: Int | None = None
    direction: str | None = None
    module: str | None = None
    class_name: str | None = None
    source: str | None = None
    compiled: bool = False
    left_bytes: Int | None = None
    gpu: Gpu | None = None
    op: Op | None = None
    counters: Counters | None = None


class Tree(model.Tree, frozen=True):
    rows: Many[Row]  # type: ignore[assignment]


class Earlier(Struct, array_like=True):
    name: str
    clock: str
    epoch: Int
    steps: Int
    ms: Float
    std_ms: Float | None


class Record(model.Record, frozen=True):
    trees: Many[Tree]
    latest: Tree | None = None
    earlier: Many[Earlier] = ()  # type: ignore[assignment]


def migrate(old: Record) -> model.Record:
    is_loop = old.stage == "loop"
    trees = tuple(_tree(tree, is_loop) for tree in old.trees)
    latest = old.latest and _tree(old.latest, is_loop)
    record = structs.replace(model.Record(*structs.astuple(old)), trees=trees, latest=latest)
    keys = _keys_by_name(record) if old.earlier else {}
    earlier = (model.Earlier(keys[e.name], *structs.astuple(e)[1:]) for e in old.earlier if e.name in keys)
    return structs.replace(record, earlier=tuple(earlier), model_has_row=is_loop)


def _tree(old: Tree, is_loop: bool) -> model.Tree:
    rows: list[model.Row] = []
    is_in_part: list[bool] = []
    for row in old.rows:
        inherits = row.parent >= 0 and is_in_part[row.parent]
        part = _PARTS.get(row.kind)
        if row.kind == "hook" and row.name in _STEP_HOOKS:
            part = "forward"
        elif is_loop and not (part or inherits) and row.name.startswith("next("):
            part = "data"
        is_in_part.append(inherits or part is not None)
        rows.append(model.Row(*structs.astuple(row)[:14], part=part, op=row.op))  # type: ignore[misc]
    columns: dict[str, tuple[Any, ...]] = {"left_bytes": tuple(row.left_bytes for row in old.rows)}
    for kind, group in ((Gpu, [r.gpu for r in old.rows]), (Counters, [r.counters for r in old.rows])):
        for name in kind.__struct_fields__ if any(group) else ():
            columns[name] = tuple(values and getattr(values, name) for values in group)
    measured = {name: values for name, values in columns.items() if values.count(None) < len(values)}
    return structs.replace(model.Tree(*structs.astuple(old)), rows=tuple(rows), columns=measured)


def _keys_by_name(record: model.Record) -> dict[str, Key]:
    """Format 1 knew an earlier row by the name that its reports printed."""
    keys: dict[str, Key] = {}
    for tree in filter(None, (record.find(record.phase, "steps"), record.module_tree)):
        scopes: dict[Key, str] = {}
        for row, key in zip(tree.rows, tree.keys, strict=True):
            if row.module is not None:
                keys[scopes.setdefault(key, f"{row.module or row.name} {key[0]}")] = key
            elif key[0] != "step":
                keys[f"{row.name} in {scopes[key[:2]]}"] = key
            else:
                name = " > ".join(key[1:]) or f"{row.name} [self]"
                keys[f"{name} [self]"] = (SELF, *key[1:])
                keys[f"{name}, on unsampled steps"] = (UNSAMPLED, *key[1:])
                keys[name] = key
    return keys | {"step": WHOLE_STEP}
