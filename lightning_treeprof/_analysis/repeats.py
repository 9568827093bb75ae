"""Which modules are the same place in repeated blocks, such as the attention of every layer."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from .._record.model import Tree

_NUMBER = re.compile(r"\d+$")


class Repeat(NamedTuple):
    """Where a module counts."""

    pattern: str  # with `*` for each block's number
    class_name: str | None
    layer: str  # the module at that place that is it, or holds it
    is_self: bool  # Its children count elsewhere.


@lru_cache(maxsize=2)
def repeats_of(*trees: Tree) -> dict[str, Repeat]:
    """By module name. Several trees get the same patterns, so that they can be compared."""
    classes = {row.module: row.class_name for tree in trees for row in tree.rows if row.module}
    children = _children(classes)
    numbered = {child for names in children.values() for child in _numbered(names)}
    found: dict[str, Repeat] = {}
    pending = [(name, "", False) for name in children.get("", ())]
    for name, above, in_block in pending:
        last, below = name.rpartition(".")[2], children.get(name, [])
        pattern = above + (_NUMBER.sub("*", last) if name in numbered else last)
        is_list = name not in classes or _is_stack(below, classes)
        is_place = in_block and not last.isdigit() and not is_list
        found[name] = repeat = Repeat(pattern, classes.get(name), name, bool(below) and not is_place)
        if is_place:
            inside = list(below)
            for child in inside:
                found[child] = repeat
                inside += children.get(child, ())
        else:
            pending += [(child, f"{pattern}.", in_block or name in numbered) for child in below]
    return found


def _children(names: Iterable[str]) -> dict[str, list[str]]:
    """With the containers that are never called, and so have no rows."""
    children: dict[str, list[str]] = defaultdict(list)
    seen = {""}
    for name in names:
        while name not in seen:
            seen.add(name)
            children[parent := name.rpartition(".")[0]].append(name)
            name = parent
    return children


def _numbered(siblings: list[str]) -> list[str]:
    """Those that are only a number, or differ from another only by one."""
    stems: dict[str, list[str]] = defaultdict(list)
    for name in siblings:
        if number := _NUMBER.search(name):
            stems[name[: number.start()]].append(name)
    return [name for stem, names in stems.items() if len(names) > 1 or stem[-1:] in "." for name in names]


def _is_stack(names: list[str], classes: dict[str, str | None]) -> bool:
    """Whether they are blocks of one class in a row, and not the layers of an MLP."""
    are_items = all(name.rpartition(".")[2].isdigit() for name in names)
    return are_items and len({classes.get(name) for name in names}) == 1
