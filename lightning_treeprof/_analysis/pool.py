"""Several epochs of one rank as one record."""

import math
import statistics
from collections.abc import Sequence

from msgspec import structs

from .._record.model import Path, Record, Row, Tree, is_additive
from .functions import without_functions


def pooled(records: Sequence[Record]) -> Record:
    last = records[-1]
    if len(records) == 1:
        return last
    phase = next((record.phase for record in records if record.phase != "warmup"), last.phase)
    groups = ([t for record in records if (t := record.find(phase, name))] for name in ("steps", "sampled"))
    trees = tuple(_pooled_tree(list(map(without_functions, group)), last.epoch) for group in groups if group)
    return structs.replace(last, trees=trees, latest=None, earlier=())


def _pooled_tree(trees: list[Tree], epoch: int) -> Tree:
    places: dict[Path, list[tuple[Tree, int]]] = {}
    for tree in trees:
        for index, path in enumerate(tree.paths):
            places.setdefault(path, []).append((tree, index))
    steps = sum(tree.steps for tree in trees)
    positions = {path: position for position, path in enumerate(places)}
    step_std = _moments([(tree.steps, tree.total_ns, tree.rows[0].std_ns) for tree in trees], steps)[1]
    rows: list[Row] = []
    for path, found in places.items():
        same = [(tree.steps, tree.rows[index]) for tree, index in found]
        mean, std = _moments([(count, row.self_ns, row.self_std_ns) for count, row in same], steps)
        calls, parent = sum(row.calls for _, row in same), positions.get(path[:-1], -1)
        row = structs.replace(same[0][1], parent=parent, calls=calls, std_ns=None if rows else step_std)
        rows.append(structs.replace(row, self_ns=round(mean * steps), self_std_ns=std))
    names = set.intersection(*(set(tree.percentiles) for tree in trees))
    return Tree(
        trees[0].phase,
        trees[0].tree,
        steps,
        tuple(rows),
        epoch,
        host_steps=sum(tree.host_steps for tree in trees),
        gpu_steps=sum(tree.gpu_steps for tree in trees),
        percentiles={name: round(statistics.fmean(t.percentiles[name] for t in trees)) for name in names},
        columns=_pooled_columns(trees, list(places.values()), steps),
    )


def _pooled_columns(
    trees: list[Tree], places: list[list[tuple[Tree, int]]], steps: int
) -> dict[str, tuple[int | None, ...]]:
    """An additive column is averaged over the epochs that measured it. Any other keeps its last value."""
    columns: dict[str, tuple[int | None, ...]] = {}
    for name in sorted({name for tree in trees for name in tree.columns}, key=is_additive):
        std_name = name.removesuffix("_ns") + "_std_ns"
        values = [
            [
                (t.steps, value, t.columns[std_name][i] if std_name in t.columns else None)
                for t, i in found
                if name in t.columns and (value := t.columns[name][i]) is not None
            ]
            for found in places
        ]
        if not is_additive(name):
            columns[name] = tuple(found[-1][1] if found else None for found in values)
            continue
        measured = sum(tree.steps for tree in trees if name in tree.columns)
        moments = [_moments(found, measured) if found else None for found in values]
        columns[name] = tuple(None if pair is None else round(pair[0] * steps) for pair in moments)
        if name.endswith("_ns"):
            columns[std_name] = tuple(None if pair is None else pair[1] for pair in moments)
    return columns


def _moments(epochs: list[tuple[int, int, int | None]], steps: int) -> tuple[float, int | None]:
    """The mean per step and its standard deviation, from each epoch's steps, sum and deviation."""
    total = sum(amount for _, amount, _ in epochs)
    if steps < 2:
        return total, None
    # The steps of the other epochs took 0, and add no squares.
    squares = sum((count - 1) * (std or 0) ** 2 + amount * amount / count for count, amount, std in epochs)
    return total / steps, round(math.sqrt(max(0.0, squares - total * total / steps) / (steps - 1)))
