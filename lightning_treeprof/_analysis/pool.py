"""Several epochs of one rank as one record."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence

from .._record.model import Gpu, Path, Record, Row, Tree


def pooled(records: Sequence[Record]) -> Record:
    last = records[-1]
    if len(records) == 1:
        return last
    phase = next((record.phase for record in records if record.phase != "warmup"), last.phase)
    groups = ([t for record in records if (t := record.find(phase, name))] for name in ("steps", "sampled"))
    trees = tuple(_pooled_tree(group, last.epoch) for group in groups if group)
    return dataclasses.replace(last, trees=trees, latest=None, earlier=())


def _pooled_tree(trees: list[Tree], epoch: int) -> Tree:
    found: dict[Path, dict[int, Row]] = {}
    for number, tree in enumerate(trees):
        for path, row in zip(tree.paths, tree.rows, strict=True):
            found.setdefault(path, {})[number] = row
    steps = sum(tree.steps for tree in trees)
    positions = {path: position for position, path in enumerate(found)}
    timed = [number for number, tree in enumerate(trees) if tree.gpu_steps]
    rows = []
    for path, parts in found.items():
        mean, std = _moments(trees, parts, range(len(trees)), lambda row: (row.self_ns, row.self_std_ns))
        gpu = None
        if any(row.gpu and row.gpu.self_ns is not None for row in parts.values()):
            gpu_mean, gpu_std = _moments(trees, parts, timed, _gpu_times)
            gpu = Gpu(round(gpu_mean * steps), self_std_ns=gpu_std)
        first = next(iter(parts.values()))
        rows.append(
            first._replace(
                parent=positions.get(path[:-1], -1),
                calls=sum(row.calls for row in parts.values()),
                self_ns=round(mean * steps),
                self_std_ns=std,
                std_ns=None,
                gpu=gpu,
            )
        )
    totals = {number: tree.rows[0]._replace(self_ns=tree.total_ns) for number, tree in enumerate(trees)}
    _, step_std = _moments(trees, totals, range(len(trees)), lambda row: (row.self_ns, row.std_ns))
    rows[0] = rows[0]._replace(std_ns=step_std)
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
    )


def _gpu_times(row: Row) -> tuple[int, int | None]:
    return (row.gpu.self_ns or 0, row.gpu.self_std_ns) if row.gpu else (0, None)


def _moments(
    trees: list[Tree],
    parts: dict[int, Row],
    numbers: Sequence[int],
    read: Callable[[Row], tuple[int, int | None]],
) -> tuple[float, int | None]:
    """The mean per step and its spread, within and between the epochs. A missing row took no time."""
    steps = total = squares = 0.0
    for number in numbers:
        count = trees[number].steps
        ns, std = read(parts[number]) if number in parts else (0, None)
        steps += count
        total += ns
        squares += (count - 1) * (std or 0) ** 2 + ns * ns / count
    if steps < 2:
        return total, None
    return total / steps, round(math.sqrt(max(0.0, squares - total * total / steps) / (steps - 1)))
