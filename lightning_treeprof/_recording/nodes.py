"""The shape of the call tree: which rows exist. It holds no times, and all phases share it."""

from dataclasses import dataclass, field

from .._record.format1 import Gpu, Row
from .._record.model import MAX_DEPTH

MAX_NAMED_ROWS = 2_000
MAX_MODULE_ROWS = 200_000
MAX_NAME_LENGTH = 200

# The roles in which a module or region has a row.
CALL, BACKWARD, RECOMPUTE = "", "backward", "recompute"

# A row's shortest and longest call, and the deviation over steps of its total and of its self time.
Variation = tuple[int | None, int | None, int | None, int | None]


@dataclass(slots=True, eq=False)
class Label:
    """Something that can own time, wherever it is called from."""

    name: str
    kind: str
    module: str | None = None
    class_name: str | None = None
    source: str | None = None
    color: int | None = None
    compiled: bool = False
    # A label that lifts becomes a sibling, not a child, of the porous labels open around it.
    lifts: bool = False
    porous: bool = False
    # The row that gathers this one when it is called at the top level.
    group: "Label | None" = None
    # Where a module is registered: (parent module, attribute name), its canonical place first.
    homes: list[tuple["Label | None", str]] = field(default_factory=list)
    key: str = ""

    def __post_init__(self) -> None:
        if len(self.name) > MAX_NAME_LENGTH and self.kind != "module":
            self.name = self.name[: MAX_NAME_LENGTH - 3] + "..."
        self.key = f"{self.kind}:{self.name}"


ROOT = Label("step", "root")
PROFILER = Label("profiler", "profiler")
GC = Label("garbage collection", "gc")
COMPILE = Label("compile", "compile")
OVERFLOW = Label("[overflow]", "overflow")
BACKWARD_PASS = Label("backward", "backward", lifts=True, porous=True)
RECOMPUTATION = Label("recompute", "recompute")
OPTIMIZER = Label("optimizer", "optimizer", lifts=True, porous=True)
GRADIENT_SYNC = Label("gradient sync", "comm")


class Node:
    """One row: a label at one place in the tree."""

    __slots__ = (
        "label", "name", "role", "parent", "depth", "children", "names", "callees",
        "scope", "direction", "recomputing", "plain", "sampled_only",
    )  # fmt: skip

    def __init__(self, label: Label, name: str, role: str, parent: "Node | None") -> None:
        self.label = label
        self.name = name
        self.role = role
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: dict[str, Node] = {}
        self.names: set[str] = set()
        self.callees: dict[Label, Node] = {}
        is_module = label.kind == "module"
        # The innermost module around this row; module names below are relative to it.
        self.scope: Label | None = label if is_module else parent.scope if parent else None
        self.direction: str | None = parent.direction if parent else None
        if label is BACKWARD_PASS:
            self.direction = "backward"
        elif is_module and role == CALL:
            self.direction = "forward"
        self.recomputing: bool = label is RECOMPUTATION or bool(parent and parent.recomputing)
        self.sampled_only = is_module or role != CALL or label is RECOMPUTATION
        # The row that holds this one's time on a step that sees no modules.
        self.plain: Node = self

    def row(
        self,
        parent: int,
        calls: int,
        self_ns: int,
        variation: Variation,
        left_bytes: int | None = None,
        gpu: Gpu | None = None,
    ) -> Row:
        label = self.label
        kind = "recompute" if self.role == RECOMPUTE else label.kind
        return Row(
            parent, self.name, kind, calls, self_ns, *variation,
            self.direction, label.module, label.class_name, label.source, label.compiled, left_bytes, gpu,
        )  # fmt: skip

    def is_above(self, other: "Node") -> bool:
        """Whether this row is `other` or one of its ancestors."""
        node: Node | None = other
        while node is not None and node.depth > self.depth:
            node = node.parent
        return node is self


class Shape:
    """Makes rows on first use, up to the caps. Rows past a cap join an overflow row of their parent."""

    def __init__(self) -> None:
        self.root = Node(ROOT, ROOT.name, CALL, None)
        self.overflowed = False
        self._room = {"named": MAX_NAMED_ROWS, "module": MAX_MODULE_ROWS}

    def child(self, parent: Node, label: Label, role: str = CALL, name: str | None = None) -> Node:
        key = label.key + role
        node = parent.children.get(key)
        if node is not None:
            return node
        if parent.label is OVERFLOW:
            return parent
        if label is not OVERFLOW and not self._take_room(parent, label, role):
            self.overflowed = True
            return self.child(parent, OVERFLOW)
        name = unique_name(name or label.name, parent.names)
        node = parent.children[key] = Node(label, name, role, parent)
        if node.sampled_only or (label is OVERFLOW and parent.sampled_only):
            node.sampled_only, node.plain = True, parent.plain
        elif parent.plain is not parent:
            node.plain = self.child(parent.plain, label)
        return node

    def _take_room(self, parent: Node, label: Label, role: str) -> bool:
        if parent.depth + 1 >= MAX_DEPTH:
            return False
        if label.kind == "module" or role != CALL:
            pool = "module"
        elif label.kind == "region" or parent.label.kind == "region" or label.kind == "other":
            pool = "named"
        else:
            return True
        # A region's rows in a model of many layers follow the size of the model, not the run's length.
        if pool == "named" and parent.plain is not parent and label.key in parent.plain.children:
            pool = "module"
        self._room[pool] -= 1
        return self._room[pool] >= 0

    def callee(self, parent: Node, label: Label, role: str) -> Node:
        """The row of a module called from `parent`, below rows for the containers that hold it."""
        node = parent.callees.get(label)
        if node is None:
            node = parent
            for container, name in _route(parent.scope, label):
                node = self.child(node, container, role, name)
            if node.label is not OVERFLOW:
                parent.callees[label] = node
        return node


def _route(scope: Label | None, label: Label) -> list[tuple[Label, str]]:
    for holder, name in label.homes:
        route = [(label, name)]
        while holder is not None and holder is not scope:
            above, holder_name = holder.homes[0]
            route.append((holder, holder_name))
            holder = above
        if holder is scope:
            return route[::-1]
    return [(label, label.name)]


def unique_name(name: str, taken: set[str]) -> str:
    """Claim `name` among its siblings, numbered if it is taken, since a path is a row's key."""
    unique, number = name, 1
    while unique in taken:
        number += 1
        unique = f"{name} #{number}"
    taken.add(unique)
    return unique
