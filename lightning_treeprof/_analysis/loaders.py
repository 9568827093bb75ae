"""Each dataloader of a record, with the time inside its workers."""

from collections.abc import Iterator

from msgspec.structs import replace

from .._record.model import Loader, Record, Row, Tree


def worker_trees(record: Record) -> Iterator[tuple[Loader, Tree]]:
    """The loaders that have one."""
    loaders = {(loader.phase, loader.name): loader for loader in record.loaders}
    for tree in record.trees:
        if tree.tree == "worker" and (loader := loaders.get((tree.phase, tree.rows[0].name))):
            yield loader, tree


def waiting_pct(record: Record, loader: Loader) -> float:
    """The share of the epoch that its caller spent waiting for it."""
    return 100 * (loader.start_ns + loader.wait_ns) / record.wall_ns if record.wall_ns else 0.0


def all_workers(record: Record, phase: str) -> Tree | None:
    """The timed batches of all of a phase's loaders, with a root for each."""
    trees = [tree for tree in record.trees if (tree.phase, tree.tree) == (phase, "worker")]
    rows: list[Row] = []
    for tree in trees:
        offset = len(rows)
        rows += [row if row.parent < 0 else replace(row, parent=row.parent + offset) for row in tree.rows]
    steps = sum(tree.steps for tree in trees)
    return Tree(phase, "worker", steps, tuple(rows), record.epoch, host_steps=steps) if trees else None
