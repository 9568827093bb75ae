"""Finds the `function` rows that a diagnosis can point to."""

from ..._record.model import Path, Tree
from .diagnosis import Place


def functions_in(tree: Tree, path: Path) -> list[int]:
    """Those that were split off the self time of the row at `path`, at any depth."""
    inside = {tree.paths.index(path): None} if path in tree.paths else {}
    for index, row in enumerate(tree.rows):
        if row.kind == "function" and row.parent in inside:
            inside[index] = None
    return list(inside)[1:]


def place_of(tree: Tree, index: int, source: str | None) -> Place:
    """The row's function that has this source, or else the row itself."""
    named = (n for n in functions_in(tree, tree.paths[index]) if tree.rows[n].source == source)
    return Place.of(tree, next(named, index))
