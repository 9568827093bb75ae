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
            if own is not None:
                own.close(self.label)
            elif active.logs:
                active.logs[-1].other_threads.close(self.label)
        except Exception as fault:
            own.fail(fault) if own else _faults.report("an annotation", fault)
