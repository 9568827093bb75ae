"""Gives the modules inside a compiled graph their rows.

For the length of an observed step, the function that launches a graph's kernels runs as its twin, which
marks each kernel. Nothing is changed while compiling, or on any other step.
"""

from collections.abc import Iterator
from contextlib import ExitStack

from ..._events.log import Observer
from ..._events.step import Mode, Step
from ..base import Collector, Context, Draft
from .calls import GraphCalls
from .graphs import Graphs

# By whether any module inside it has a row.
_ENDINGS = {
    False: ", so it is timed as a whole.",
    True: "; its modules ran eagerly, as after a graph break in a loop.",
}


class CompiledCollector(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._graphs = Graphs(context.log.tree)
        self._notes: dict[str, None] = {}
        self._step_undo = context.undo.enter_context(ExitStack())

    def observe(self, step: Step) -> Observer:
        return GraphCalls(
            self.context.log,
            self._graphs,
            self._notes,
            self._step_undo,
            is_inspected=step.mode is Mode.INSPECT,
        )

    def report(self, draft: Draft) -> None:
        draft.notes += [*self._notes, *self._other_backends(draft)]
        for tree in draft.sampled:
            if any(fused := [1 if node in self._graphs.fused else None for node in tree.nodes]):
                tree.columns["fused"] = fused

    def _other_backends(self, draft: Draft) -> Iterator[str]:
        reached = self._graphs.reached
        nodes = [
            node for tree in draft.sampled for node in tree.nodes if node.label.compiled and not node.role
        ]
        callers = {node.parent for node in nodes}
        missed = [
            node for node in nodes if node.parent and not node.parent.label.compiled and node not in reached
        ]
        for shows_modules, ending in _ENDINGS.items():
            if names := list(
                {node.label.name: None for node in missed if (node in callers) == shows_modules}
            ):
                more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
                yield f"{names[0]}{more} ran no Inductor graph{ending}"
        if not (missed or reached) and draft.sampled and self.context.log.pauses.compilations:
            yield "No Inductor graph ran. Code that another back end compiled shows no modules."

    def new_epoch(self) -> None:
        self._notes.clear()
