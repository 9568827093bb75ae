"""A step as one flat list of self times, each from the best tree that has it.

Rows that every step measures come from the `steps` tree. Where sampling splits such a row into
modules, the pieces stand in for it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from .._record.model import Path, Record, Row, Tree
from .rows import module_tree

CPU, CUDA = "cpu", "cuda"
UNSAMPLED = ", on unsampled steps"


@dataclass(slots=True)
class Cost:
    name: str
    tree: Tree
    index: int  # of the first row with this name
    ms: float
    std_ms: float | None
    steps: int
    # How much more the samples had in this part of the step than ordinary steps do: possibly noise.
    surplus_ms: float = 0.0
    idle_ms: float | None = None
    syncs: float = 0.0

    @property
    def row(self) -> Row:
        return self.tree.rows[self.index]

    @property
    def is_loader(self) -> bool:
        return self.row.kind == "data" or self.row.name.startswith("next(")

    @property
    def error_ms(self) -> float:
        return standard_error(self.std_ms, self.steps)


def standard_error(std_ms: float | None, steps: int) -> float:
    return (std_ms or 0.0) / math.sqrt(max(1, steps))


def row_names(tree: Tree) -> list[str]:
    """A name for each row that reads well alone. Calls of one module from several places share one."""
    names: list[str] = []
    scopes: list[str | None] = []
    for row in tree.rows:
        scope = scopes[row.parent] if row.parent >= 0 else None
        if row.module is not None:
            name = f"{row.module or row.name} {'recompute' if row.kind == 'recompute' else row.direction}"
            scope = name
        elif row.parent < 0:
            name = f"{row.name} [self]"
        elif scope is not None:
            name = f"{row.name} in {scope}"
        elif (above := tree.rows[row.parent]).parent < 0 or (above.kind == "callback" and not above.calls):
            name = row.name
        else:
            name = f"{names[row.parent]} > {row.name}"
        names.append(name)
        scopes.append(scope)
    return names


def costs_of(record: Record, clock: str = CPU) -> dict[str, Cost]:
    """The main phase's costs by name. Several outputs of one epoch ask, so the answer is kept."""
    if clock not in record.memo:
        record.memo[clock] = _costs(record.find(record.phase, "steps"), module_tree(record), clock)
    found: dict[str, Cost] = record.memo[clock]
    return found


def _costs(steps: Tree | None, sampled: Tree | None, clock: str) -> dict[str, Cost]:
    found: dict[str, Cost] = {}
    if clock == CUDA and not (sampled and sampled.gpu_steps):
        return found
    if sampled is None:
        if steps is not None:
            for index, name in enumerate(row_names(steps)):
                _add(found, name, steps, index, CPU)
        return found
    names = row_names(sampled)
    pieces = _pieces(sampled, set(steps.paths) if steps else set())
    split = {path for path, rows in pieces.items() if len(rows) > 1 or sampled.paths[rows[0]] != path}
    for path in split:
        first = pieces[path][0]
        if sampled.paths[first] == path and sampled.rows[first].parent >= 0:
            names[first] += " [self]"
    if clock == CUDA or steps is None:
        for index, name in enumerate(names):
            _add(found, name, sampled, index, clock)
        return found
    for index, (name, path) in enumerate(zip(row_names(steps), steps.paths, strict=True)):
        if path not in split:
            cost = _add(found, name, steps, index, CPU)
            for piece in pieces.get(path, ()) if cost else ():
                _add_gpu_waits(found[name], sampled, piece)
            continue
        usual = steps.ms(steps.rows[index].self_ns)
        surplus = sampled.ms(sum(sampled.rows[piece].self_ns for piece in pieces[path])) - usual
        for piece in pieces[path]:
            if cost := _add(found, names[piece], sampled, piece, CPU):
                cost.surplus_ms = max(0.0, surplus)
                _add_gpu_waits(cost, sampled, piece)
        # Work done only now and then, which the samples missed.
        if -surplus > 0.3 * usual and (cost := _add(found, name + UNSAMPLED, steps, index, CPU)):
            cost.ms = -surplus
    return found


def _pieces(sampled: Tree, ordinary: set[Path]) -> dict[Path, list[int]]:
    """The sampled rows that make up the self time of each row of an ordinary step."""
    pieces: defaultdict[Path, list[int]] = defaultdict(list)
    homes: list[Path] = []
    for index, row in enumerate(sampled.rows):
        home = homes[row.parent] if row.parent >= 0 else ()
        if row.module is None and row.kind != "recompute":
            is_mirror = row.kind == "region" and row.direction == "backward"
            if not is_mirror or (*home, row.name) in ordinary:
                home = (*home, row.name)
        homes.append(home)
        pieces[home].append(index)
    return dict(pieces)


def _add(found: dict[str, Cost], name: str, tree: Tree, index: int, clock: str) -> Cost | None:
    row = tree.rows[index]
    if clock == CPU:
        ns, std_ns, steps = row.self_ns, row.self_std_ns, tree.host_steps or tree.steps
    elif row.gpu and row.gpu.self_ns:
        ns, std_ns, steps = row.gpu.self_ns, row.gpu.self_std_ns, tree.gpu_steps
    else:
        return None
    if not ns or row.kind == "profiler":
        return None
    std_ms = None if std_ns is None else std_ns / 1e6
    cost = found.get(name)
    if cost is None:
        cost = found[name] = Cost(name, tree, index, tree.ms(ns), std_ms, steps)
    else:
        cost.ms += tree.ms(ns)
        cost.std_ms = None if std_ms is None else std_ms + (cost.std_ms or 0)
    return cost


def _add_gpu_waits(cost: Cost, sampled: Tree, index: int) -> None:
    if gpu := sampled.rows[index].gpu:
        cost.idle_ms = (cost.idle_ms or 0.0) + sampled.ms(gpu.idle_ns)
        cost.syncs += gpu.syncs / max(1, sampled.gpu_steps)


def ranked(found: dict[str, Cost]) -> list[Cost]:
    return sorted(found.values(), key=lambda cost: -cost.ms)
