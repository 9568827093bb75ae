"""Where a run was when it ran out of memory, and what held the memory then."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import nn

from ... import _torch_private as torch_private
from ..._events.active import RunLog, active
from ..._events.call_tree import Frame
from ..._events.labels import Label
from ..._events.step import Step
from ..._patches import Entry, hold
from ..._record.model import Memory, OutOfMemory
from ..._torch_private import memory as private
from ..base import Context
from ..modules import catalogs
from .blocks import Block, Holdings
from .readings import Usage, gpu_usage
from .state import Census

# CUDA itself, cuBLAS and the CPU's allocator fail with a plain RuntimeError.
_HOST_MESSAGE = "DefaultCPUAllocator: "
_MESSAGES = ("CUDA error: out of memory", "STATUS_ALLOC_FAILED", _HOST_MESSAGE)
_CALLS = ("_wrapped_call_impl", "_call_impl", "forward")

# The stack that made each autograd node of a step, by the node's name and its distance from the start of its
# pass; None where two passes disagree. It holds for any step with a graph like that one.
Places = dict[tuple[str, int], Frame | None]

_watched: dict[RunLog | None, "Failures"] = {}


def add_places(places: Places, nodes: Sequence[Any], forwards: Sequence[Frame | None]) -> None:
    start = torch_private.next_sequence_number()
    for node, frame in zip(nodes, forwards, strict=True):
        place = node.name(), start - torch_private.sequence_number(node)
        places[place] = frame if places.get(place, frame) is frame else None


def errors_now() -> Iterator[BaseException]:
    """Those of memory behind the exception that is being handled, or that ended the script."""
    error, seen = sys.exc_info()[1] or getattr(sys, "last_value", None), set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        text = error.args[0] if isinstance(error, RuntimeError) and error.args else None
        if isinstance(error, torch.OutOfMemoryError) or (
            isinstance(text, str) and any(message in text for message in _MESSAGES)
        ):
            yield error
        error = error.__cause__ or error.__context__


class _Refusal(NamedTuple):
    """An allocation that failed. Many are harmless: cuDNN tries large workspaces, and so do users."""

    steps: int  # of the log
    step: Step | None
    frame: Frame
    node: tuple[str, int] | None  # the running autograd node's name and sequence number
    requested_bytes: int
    usage: Usage


@cache
def watch_allocator() -> None:
    """By the time that an exception ends the run, its stack is gone and much of its memory is free."""
    private.on_out_of_memory(_refused)


@torch_private.never_compiled
def _refused(device: int, requested: int, *_: int) -> None:
    if (failures := _watched.get(active.here())) is not None:
        failures.note_refusal(device, requested)


class Failures:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._refusal: _Refusal | None = None
        self.forget()
        hold(context.undo, Entry(_watched, context.log, self))

    def forget(self) -> None:
        self.found: OutOfMemory | None = None
        # A run can start in the handler of an earlier one's error. Holding that would hold its tensors.
        self._known = {(id(error), str(error)) for error in errors_now()}

    def note_refusal(self, device: int, requested: int) -> None:
        log = self._context.log
        with log.faults.guard("noting a failed allocation"):
            node = private.running_node()
            place = node and (node.name(), torch_private.sequence_number(node))
            step = self._context.step()
            self._refusal = _Refusal(log.steps, step, log.top, place, requested, gpu_usage(device))

    def new_error(self, *, on_gpu: bool) -> BaseException | None:
        """The figures of a job on a GPU cannot explain a lack of the host's memory."""
        errors = (error for error in errors_now() if (id(error), str(error)) not in self._known)
        errors = (error for error in errors if not (on_gpu and _HOST_MESSAGE in str(error)))
        return next(errors, None) if self.found is None else None

    def add_followed(
        self, error: BaseException, step: Step, frame: Frame | None, held: Memory
    ) -> OutOfMemory:
        self.found = replace(self._describe(error, frame, {}, held), phase=step.loop, step=step.index)
        return self.found

    def add_unfollowed(
        self, error: BaseException, census: Census, gpu: int | None, carried: int, places: Places
    ) -> OutOfMemory:
        """State is counted. The rest of the allocator's bytes are activations, if the step added them."""
        refusal = self._refusal_behind(error)
        allocated = (refusal.usage if refusal and gpu is not None else gpu_usage(gpu)).allocated
        holdings = Holdings.of(
            Block(storage.nbytes(), shares=list(shares.values()))
            for storage, shares in census.items()
            if gpu is None or storage.device == torch.device("cuda", gpu)
        )
        held = holdings.summary(self._context.log.epoch, None, from_allocator=allocated is not None)
        found = self._describe(error, None, places, held)
        if allocated is None:
            held = replace(held, activations=None)
        else:
            rest = max(0, allocated - held.total)
            activations = 0 if refusal and refusal.frame.label.kind == "optimizer" else max(0, rest - carried)
            held = replace(held, activations=activations, other=held.other + rest - activations)
        self.found = replace(found, memory=replace(held, step=found.step, holders=()))
        return self.found

    def _refusal_behind(self, error: BaseException) -> _Refusal | None:
        refusal = self._refusal
        is_recent = refusal is not None and self._context.log.steps - refusal.steps <= 1
        return refusal if is_recent and isinstance(error, torch.OutOfMemoryError) else None

    def _describe(
        self, error: BaseException, frame: Frame | None, places: Places, held: Memory
    ) -> OutOfMemory:
        refusal = self._refusal_behind(error)
        frame = refusal.frame if refusal else frame
        row = frame.node.unsampled if frame else None
        if frame and (node := frame.node).scope:
            module: Label | None = node.scope
            direction = "recompute" if node.recomputing else node.direction
        else:
            module, direction = self._unseen_module(error, refusal, places)
        return OutOfMemory(
            phase=refusal.step.loop if refusal and refusal.step else self._context.current_phase(),
            step=refusal.step.index if refusal and refusal.step else None,
            memory=held,
            row=row.name if row and row.parent else None,
            module=module.name if module else None,
            class_name=module.class_name if module else None,
            source=module.source if module else None,
            direction=direction,
            requested_bytes=refusal.requested_bytes if refusal else None,
            reserved_bytes=refusal.usage.reserved if refusal else None,
        )

    def _unseen_module(
        self, error: BaseException, refusal: _Refusal | None, places: Places
    ) -> tuple[Label | None, str | None]:
        """The innermost module and its direction, as far as they can be told on a step that sees none."""
        catalog, found, in_backward = catalogs[self._context.log], None, False
        catalog.allow_rescan()
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if (function := frame.f_code.co_name) == torch_private.ENGINE_ENTRY[1]:
                found, in_backward = None, True
            elif function in _CALLS and isinstance(module := frame.f_locals.get("self"), nn.Module):
                found = (catalog.known(module) or catalog.find(module)).label or found
        if found:
            return found, "recompute" if in_backward else "forward"
        if refusal and refusal.node:
            name, number = refusal.node
            forward = places.get((name, torch_private.next_sequence_number() - number))
            return forward.node.scope if forward else None, "backward"
        return None, "backward" if in_backward else None
