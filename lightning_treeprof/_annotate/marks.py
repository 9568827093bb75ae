"""The two ends of any annotation. Callers test `board.on` first, which is all that an idle one costs."""

from threading import get_ident

from .._faults import Faults
from .._recording.gpu import devices
from .._recording.nodes import Label
from .._recording.nsight import nvtx
from .._recording.switchboard import board
from .._recording.torch_private import never_compiled

_faults = Faults()


@never_compiled
def begin(label: Label, sync: bool) -> None:
    recorder = board.by_thread.get(get_ident()) or board.here()
    if sync:
        devices.synchronize()
    try:
        if recorder is not None:
            recorder.timeline.open(label)
        elif board.running:
            board.running[-1].other_threads.open(label)
        if (board.nvtx or (recorder is None and _is_traced())) and not (recorder and recorder.tracing):
            nvtx.open_standalone(label)
    except Exception as error:
        recorder.fail(error) if recorder else _faults.report("an annotation", error)


@never_compiled
def end(label: Label, sync: bool) -> None:
    recorder = board.by_thread.get(get_ident()) or board.here()
    if sync:
        devices.synchronize()
    try:
        if board.open_ranges:
            nvtx.close_standalone(label)
        if recorder is not None:
            recorder.timeline.close(label)
        elif board.running:
            board.running[-1].other_threads.close(label)
    except Exception as error:
        recorder.fail(error) if recorder else _faults.report("an annotation", error)


def _is_traced() -> bool:
    return any(recorder.tracing for recorder in board.running)
