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


def repeats_of(*trees: Tree) -> dict[str, Repeat]:
    """By module name. Several trees get the same patterns, so that they can be compared."""
    rows = [row for tree in trees for row in tree.rows if row.module]
    classes = {str(row.module): row.class_name for row in rows}
    return _repeats(tuple(classes.items()), frozenset(row.module for row in rows if row.calls or row.self_ns))


# Each epoch has the same modules.
@lru_cache(maxsize=1)
def _repeats(modules: tuple[tuple[str, str | None], ...], called: frozenset[str | None]) -> dict[str, Repeat]:
    classes = dict(modules)
    children = _children(classes)
    numbered = {child for names in children.values() for child in _numbered(names)}
    found: dict[str, Repeat] = {}
    # The modules that share a pattern, which is to be extended by their children's names.
    pending = [("", [""], False)]
    for above, parents, in_block in pending:
        alike: dict[str, list[str]] = defaultdict(list)
        for name in (child for parent in parents for child in children.get(parent, ())):
            last = name.rpartition(".")[2]
            alike[_NUMBER.sub("*", last) if name in numbered else last].append(name)
        for last, names in alike.items():
            is_list = all(name not in called or _is_stack(children.get(name, []), classes) for name in names)
            is_place = in_block and last != "*" and not is_list
            for name in names:
                repeat = Repeat(above + last, classes.get(name), name, name in children and not is_place)
                found |= dict.fromkeys(_with_descendants(name, children) if is_place else [name], repeat)
            if not is_place:
                pending.append((f"{above}{last}.", names, in_block or names[0] in numbered))
    return found


def _with_descendants(name: str, children: dict[str, list[str]]) -> list[str]:
    names = [name]
    for parent in names:
        names += children.get(parent, ())
    return names


def _children(names: Iterable[str]) -> dict[str, list[str]]:
    """Also of containers that have no rows."""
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
