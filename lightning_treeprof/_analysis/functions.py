"""`function` rows are estimates that come and go, so rows are judged and compared with them folded in."""

from functools import lru_cache

from msgspec.structs import replace

from .._record.model import Path, Row, Tree

# A function stands for the one that calls it if it has this much of its time.
_MOST = 0.7


@lru_cache(maxsize=4)
def without_functions(tree: Tree) -> Tree:
    """The tree as it was measured: each function's time is its row's self time again."""
    if all(row.kind != "function" for row in tree.rows):
        return tree
    rows: list[Row] = []
    kept: list[int] = []
    places: list[int] = []
    for index, row in enumerate(tree.rows):
        parent = places[row.parent] if row.parent >= 0 else -1
        if row.kind == "function" and parent >= 0:
            rows[parent] = replace(rows[parent], self_ns=rows[parent].self_ns + row.self_ns)
            places.append(parent)
        else:
            places.append(len(rows))
            rows.append(replace(row, parent=parent))
            kept.append(index)
    columns = {name: tuple(values[index] for index in kept) for name, values in tree.columns.items()}
    return replace(tree, rows=tuple(rows), columns=columns)


def costliest_function(tree: Tree, path: Path) -> tuple[Row, float] | None:
    """The function that best explains the self time of the row at `path`, and its milliseconds a step."""
    below: dict[int, int] = {}
    for index, row in enumerate(tree.rows):
        if row.kind == "function" and tree.cpu_ns[index] >= tree.cpu_ns[below.get(row.parent, index)]:
            below[row.parent] = index
    found = next((index for parent, index in below.items() if tree.paths[parent] == path), None)
    if found is None:
        return None
    while found in below and tree.cpu_ns[below[found]] >= _MOST * tree.cpu_ns[found]:
        found = below[found]
    return tree.rows[found], tree.ms(tree.cpu_ns[found])
