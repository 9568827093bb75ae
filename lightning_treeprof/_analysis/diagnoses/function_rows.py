"""Finds the `function` rows that a diagnosis can point to."""

from functools import lru_cache

from ..._record.model import Path, Tree
from .diagnosis import Place


def functions_in(tree: Tree, path: Path) -> list[int]:
    """Those that were split off the self time of the row at `path`, at any depth."""
    return _by_owner(tree).get(path, [])


@lru_cache(maxsize=8)
def _by_owner(tree: Tree) -> dict[Path, list[int]]:
    """A function owns those below it too."""
    found: dict[Path, list[int]] = {}
    for index, row in enumerate(tree.rows):
        while row.kind == "function" and row.parent >= 0:
            found.setdefault(tree.paths[row.parent], []).append(index)
            row = tree.rows[row.parent]
    return found


def place_of(tree: Tree, index: int, source: str | None) -> Place:
    """The row's function that has this source, or else the row itself."""
    named = (n for n in functions_in(tree, tree.paths[index]) if tree.rows[n].source == source)
    return Place.of(tree, next(named, index))
