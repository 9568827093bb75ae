"""The two ends of any annotation."""

from threading import get_ident

from torch.compiler import is_dynamo_compiling

from .._collectors import ranges
from .._collectors.gpu import devices
from .._events.active import RunLog, active
from .._events.labels import Label
from .._faults import Faults
from .._torch_private import never_compiled

_faults = Faults()
_HOOKS = ("hook", "callback")


class Annotation:
    """It holds no state, so one object serves every use of a name: nested, or in any thread."""

    __slots__ = ("label", "sync")

    def __init__(self, label: Label, sync: bool) -> None:
        self.label = label
        self.sync = sync

    # The test for Dynamo comes first, or compiled code would guard on whether a profiler runs.
    @never_compiled
    def __enter__(self) -> None:
        if is_dynamo_compiling() or not active.on:
            return
        if self.sync and active.enabled:
            devices.synchronize()
        own = active.by_thread.get(get_ident()) or active.here()
        try:
            if log := own or (active.logs and active.logs[-1].other_threads.log()):
                # Settings can change before the end, so even a silenced call is kept track of.
                log.open(self.label) if active.enabled else log.open_silently(self.label)
            if active.nvtx or own is None:
                self._open_range(own)
        except Exception as error:
            own.fail(error) if own else _faults.report("an annotation", error)

    def _open_range(self, own: RunLog | None) -> None:
        """Unless the step's own ranges have this one."""
        is_wanted = active.nvtx or any(log.traced for log in active.logs)
        if is_wanted and not (own and own.traced):
            ranges.open_standalone(self.label)

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if is_dynamo_compiling() or not active.on:
            return
        if self.sync and active.enabled:
            devices.synchronize()
        own = active.by_thread.get(get_ident()) or active.here()
        try:
            if active.open_ranges:
                ranges.close_standalone(self.label)
            if own is not None and (top := own.top).key == self.label.key:
                own.move(top.parent)
            elif own is not None:
                own.close(self.label)
                if own.top is top and kind is None:
                    _warn_if_ended_with_a_hook(own, self.label)
            elif active.logs:
                active.logs[-1].other_threads.close(self.label)
        except Exception as fault:
            own.fail(fault) if own else _faults.report("an annotation", fault)


def _warn_if_ended_with_a_hook(log: RunLog, label: Label) -> None:
    """For an exit with nothing to end. Only a row in another hook tells it from one begun before the run."""
    frames = [log.tree.base] if log.top.label.kind in _HOOKS else []
    for frame in frames:
        if frame.label.kind in _HOOKS and label.key in frame.children and not log.top.is_within(frame):
            message = (
                f"region {label.name!r} was left in a later hook, but ended with the hook that entered it. "
                "To time across hooks, use trainer.profiler.start(name) and stop(name)."
            )
            return log.faults.warn_once(message, key="region across hooks")
        frames += (call for call in frame.children.values() if call.label.kind not in ("module", "region"))
    return None
