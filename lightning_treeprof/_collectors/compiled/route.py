"""The call stacks that one run of a graph passes through."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from ..._events.call_tree import CallTree, Frame, Node
from ..._events.labels import RECOMPUTATION, Label
from .operations import Call


class Place(NamedTuple):
    """Where a kernel's time goes. With no call, that is the row in which the graph runs."""

    call: Call | None
    is_recomputed: bool = False


class Plan(NamedTuple):
    """What a graph does, in terms of module calls. It serves every module that shares the graph."""

    backward: bool
    places: list[Place]  # those that get a row, in the rows' order
    owners: list[Place]  # of each kernel
    fused: set[Place]


_Stack = tuple[Place, ...]


class Route:
    """Inductor reorders work, so a call can have several stretches. The first one counts as the call."""

    def __init__(self, plan: Plan, labels: Mapping[Call, Label | None], tree: CallTree, top: Frame) -> None:
        self._plan, self._labels, self._tree, self._top = plan, labels, tree, top
        self._stacks: dict[Place, _Stack] = {Place(None): (), Place(None, True): (Place(None, True),)}
        # For each kernel, the stacks to pass through before it.
        self.moves: list[list[Frame]] = [[] for _ in plan.owners]
        tree.mark_compiled(top.node)
        rows = self._make_rows()
        self.nodes = list(rows.values())
        self.fused = {rows[stack] for place in plan.fused if (stack := self._stack(place)) in rows}
        self._add_moves(_visits(list(map(self._stack, plan.owners)), list(map(self._stack, plan.places))))

    def _stack(self, place: Place) -> _Stack:
        """The calls around it that have a row. A wrapper shares one with the module inside it."""
        if place not in self._stacks and place.call is not None:
            around = self._stack(place._replace(call=place.call.parent))
            label = self._labels[place.call]
            outer = self._labels[around[-1].call] if around and around[-1].call else self._top.node.scope
            has_row = label is not None and (outer is None or label.module != outer.module)
            self._stacks[place] = (*around, place) if has_row else around
        return self._stacks[place]

    def _enter(self, caller: Frame, place: Place, *, counted: bool) -> Frame:
        tree = self._tree
        if place.call and (label := self._labels[place.call]):
            return tree.inline(
                caller, label, undoes=self._plan.backward and not place.is_recomputed, counted=counted
            )
        frame = tree.inline(caller, RECOMPUTATION, undoes=False, counted=counted)
        scope = self._top.node.scope
        return tree.inline(frame, scope, undoes=False, counted=counted) if scope else frame

    def _make_rows(self) -> dict[_Stack, Node]:
        """They are listed in the order in which they are made."""
        frames: dict[_Stack, Frame] = {(): self._top}
        for stack in map(self._stack, self._plan.places):
            for depth, place in enumerate(stack):
                if stack[: depth + 1] not in frames:
                    frames[stack[: depth + 1]] = self._enter(frames[stack[:depth]], place, counted=False)
        return {stack: frame.node for stack, frame in frames.items()}

    def _add_moves(self, visits: list[tuple[int, _Stack]]) -> None:
        steps = list(pairwise([(), *(stack for _, stack in visits)]))
        stretches = Counter(place for before, stack in steps for place in stack if place not in before)
        frames, seen = [self._top], set()
        for (kernel, _), (before, stack) in zip(visits, steps, strict=True):
            shared = sum(place in before for place in stack)
            del frames[shared + 1 :]
            for place in stack[shared:]:
                is_first = place not in seen and not (place.call and place.call.began_earlier)
                frames.append(frame := self._enter(frames[-1], place, counted=is_first))
                frame.is_whole = (
                    is_first and stretches[place] == 1 and not (place.call and place.call.ends_later)
                )
                seen.add(place)
            if stack != before:
                self.moves[kernel].append(frames[-1])


def _visits(owners: list[_Stack], rows: list[_Stack]) -> list[tuple[int, _Stack]]:
    """Each kernel's stack. A call with no kernel is passed through as its caller begins, to have a row."""
    busy = {place for stack in owners for place in stack}
    callers = {place for stack in rows for place in stack[:-1]}
    idle: defaultdict[Place | None, list[_Stack]] = defaultdict(list)
    for stack in dict.fromkeys(rows):
        if stack and stack[-1] not in busy and stack[-1] not in callers:
            idle[next((place for place in reversed(stack) if place in busy), None)].append(stack)
    visits = []
    for kernel, stack in enumerate(owners):
        visits += [(kernel, other) for place in (None, *stack) for other in idle.pop(place, ())]
        visits.append((kernel, stack))
    return visits
