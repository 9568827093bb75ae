"""Ownership marks: at every instant one row owns the host clock, so the rows add up by construction."""

from collections.abc import Callable
from typing import Any

from .nodes import PROFILER, ROOT, Label, Node, Shape

Clock = Callable[[], int]
NEVER = 2**63
_MAX_PAUSES = 1_000
LONGEST_TAPE = 20_000

# A mark as the tape has it: a label that opens, or the key of one that closes.
Token = Label | str


class Cell:
    """What one row gathered in the current step."""

    __slots__ = ("self_ns", "below_ns", "calls", "min_ns", "max_ns")

    def __init__(self) -> None:
        self.self_ns = 0
        self.below_ns = 0
        self.calls = 0
        self.min_ns = NEVER
        self.max_ns = -1

    def count(self, ns: int) -> None:
        self.calls += 1
        self.min_ns = min(self.min_ns, ns)
        self.max_ns = max(self.max_ns, ns)


# Parents come before their children.
Cells = dict[Node, Cell]


def cell_of(cells: Cells, node: Node) -> Cell:
    """The node's cell, made if need be, after those of its ancestors."""
    missing = []
    above: Node | None = node
    while above is not None and above not in cells:
        missing.append(above)
        above = above.parent
    for new in reversed(missing):
        cells[new] = Cell()
    return cells[node]


class Frame:
    """One open call. It has no `__init__`, which would add a tenth to the cost of a region."""

    __slots__ = ("label", "node", "start", "up", "lifted")
    label: Label
    node: Node
    start: int
    up: "Frame"
    lifted: bool


class Timeline:
    """The open calls of one thread, and the time that each row has owned since the last cut."""

    def __init__(self, clock: Clock, shape: Shape) -> None:
        self.clock = clock
        self.shape = shape
        self.base = self.top = base = Frame()
        base.label, base.node, base.start, base.up, base.lifted = ROOT, shape.root, 0, base, False
        self.owner = Cell()
        self.cells: Cells = {shape.root: self.owner}
        self.last = clock()
        # Told of each new owner on a detailed step, on the profiler's time.
        self.observer: Callable[[Frame], None] | None = None
        # (label, start, end) of collections and compilations. They can interrupt any line of this
        # class, so they are only noted when they happen, and settled at the next mark.
        self.pauses: list[tuple[Label, int, int]] = []
        # While there is a tape, marks are only written on it: token, time, token, time.
        self.tape: list[Any] | None = None
        self.on_catch_up: Callable[[list[Any]], None] = self.play_all
        # Time that belongs to no open call: the profiler's own, and pauses.
        self._apart = 0
        self._own_ns = 0

    def open(self, label: Label) -> None:
        now = self.clock()
        if (tape := self.tape) is not None:
            tape += (label, now)
            if len(tape) > LONGEST_TAPE:
                self.catch_up()
            return
        if label.lifts:
            self._open_lifted(label, now)
        else:
            parent = self.top.node
            self.push(label, parent.children.get(label.key) or self.shape.child(parent, label), now)
        if self.observer is not None:
            self.observe(now)

    def close(self, label: Label) -> None:
        """End the innermost call of `label`, and any left open inside it. A stray close does nothing."""
        now = self.clock()
        if (tape := self.tape) is not None:
            tape += (label.key, now)
            return
        if self.top.label is label:
            self.pop(now)
        else:
            self.play(label.key, now)
        if self.observer is not None:
            self.observe(now)

    def catch_up(self) -> None:
        """Stop taping. Until then, only `open`, `close` and `note_pause` may be used."""
        if (tape := self.tape) is not None:
            self.tape = None
            self.on_catch_up(tape)

    def play_all(self, tape: list[Any]) -> None:
        for token, now in zip(tape[::2], tape[1::2], strict=True):
            self.play(token, now)

    def play(self, token: Token, now: int) -> None:
        if isinstance(token, str):
            frame = self.top
            while frame is not self.base and frame.label.key != token:
                frame = frame.up
            while frame is not self.base and self.top is not frame.up:
                self.pop(now)
        elif token.lifts:
            self._open_lifted(token, now)
        else:
            self.push(token, self.shape.child(self.top.node, token), now)

    def _open_lifted(self, label: Label, now: int) -> None:
        holder = self.top
        while holder.label.porous:
            holder = holder.up
        parent = holder.node
        if label.group is not None and holder is self.base:
            parent = parent.children.get(label.group.key) or self.shape.child(parent, label.group)
        lifted = holder is not self.top
        self.push(label, parent.children.get(label.key) or self.shape.child(parent, label), now)
        self.top.lifted = lifted

    def push(self, label: Label, node: Node, now: int) -> None:
        if self.pauses:
            self._settle(now)
        self.owner.self_ns += now - self.last
        self.last = now
        cells = self.cells
        cell = cells.get(node)
        if cell is None:
            if node.parent in cells:
                cell = cells[node] = Cell()
            else:
                cell = cell_of(cells, node)
        cell.calls += 1
        self.owner = cell
        frame = Frame()
        frame.label = label
        frame.node = node
        frame.start = now - self._apart
        frame.up = self.top
        frame.lifted = False
        self.top = frame

    def pop(self, now: int) -> None:
        if self.pauses:
            self._settle(now)
        self.owner.self_ns += now - self.last
        self.last = now
        frame = self.top
        self.top = up = frame.up
        ns = now - self._apart - frame.start
        cell = self.cells[frame.node]
        if ns < cell.min_ns:
            cell.min_ns = ns
        if ns > cell.max_ns:
            cell.max_ns = ns
        self.owner = self.cells[up.node]
        if frame.lifted:
            while not up.node.is_above(frame.node):
                up.start += ns
                up = up.up

    def holds(self, frame: Frame) -> bool:
        above = self.top
        while above is not frame and above is not self.base:
            above = above.up
        return above is frame

    def unwind(self, frame: Frame, now: int) -> None:
        """End every call inside `frame`, if that is still open."""
        if self.holds(frame):
            while self.top is not frame:
                self.pop(now)

    def park(self, frame: Frame) -> Frame | None:
        """Set aside a suspended coroutine's calls. It owns the wait until something else is marked."""
        if not self.holds(frame):
            return None
        innermost, self.top = self.top, frame.up
        return innermost

    def resume(self, frame: Frame, innermost: Frame) -> None:
        now = self.clock()
        self.advance(now)
        frame.up, self.top = self.top, innermost
        self._seat()
        if self.observer is not None:
            self.observe(now)

    def note_pause(self, label: Label, start: int, end: int) -> None:
        pauses = self.pauses
        marked = self.tape[-1] if self.tape else self.last
        if len(pauses) >= _MAX_PAUSES and pauses[-1][0] is label and pauses[-1][1] >= marked:
            # A long stretch without marks: lengthen the last entry, as only the sum matters.
            pauses[-1] = label, pauses[-1][1], pauses[-1][2] + end - start
        else:
            pauses.append((label, start, end))

    def observe(self, since: int) -> None:
        """Tell the observer of the owner that took over at `since`, on the profiler's time."""
        if since > self.last:
            self.advance(since)
        if self.observer is not None:
            self.observer(self.top)
        self.last = now = self.clock()
        self._own_ns += now - since
        self._apart += now - since

    def charge(self, since: int) -> int:
        """Give the time from `since` until now to the profiler. Returns now."""
        if since > self.last:
            self.advance(since)
        since = self.last
        self.last = now = self.clock()
        self._own_ns += now - since
        self._apart += now - since
        return now

    def advance(self, now: int) -> None:
        if self.pauses:
            self._settle(now)
        self.owner.self_ns += now - self.last
        self.last = now

    def peek(self, now: int) -> Cells:
        """The cells up to `now`, which stay the timeline's."""
        self.advance(now)
        if self._own_ns:
            cell = self._top_level(PROFILER)
            cell.self_ns += self._own_ns
            self._own_ns = 0
        return self.cells

    def cut(self, now: int) -> Cells:
        """Hand over the cells up to `now`, and start new ones. Open calls carry on."""
        cells = self.peek(now)
        self.owner = Cell()
        self.cells = {self.shape.root: self.owner}
        if self.top is not self.base:
            self._seat()
        return cells

    def _seat(self) -> None:
        frame = self.top
        self.owner = cell_of(self.cells, frame.node)
        while frame is not self.base:
            cell_of(self.cells, frame.node)
            frame = frame.up

    def _top_level(self, label: Label) -> Cell:
        root = self.shape.root
        node = root.children.get(label.key) or self.shape.child(root, label)
        return self.cells.get(node) or self.cells.setdefault(node, Cell())

    def _settle(self, now: int) -> None:
        pauses, self.pauses = self.pauses, []
        covered = self.last
        for label, start, end in sorted(pauses, key=lambda pause: pause[1]):
            if end > now:
                self.pauses.append((label, start, end))
            elif (ns := end - max(start, covered)) > 0:
                covered = end
                cell = self._top_level(label)
                cell.self_ns += ns
                cell.count(ns)
                self.last += ns
                self._apart += ns
