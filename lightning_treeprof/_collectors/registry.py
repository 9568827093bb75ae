"""Every collector. Observers are told of events in this order."""

from .backward import BackwardCollector
from .base import Collector
from .compiled.collector import CompiledCollector
from .cpu import CpuCollector
from .debugging import DebuggingCollector
from .functions.collector import FunctionCollector
from .gpu.collector import GpuCollector
from .memory.collector import MemoryCollector
from .modules import ModuleCollector
from .nvtx import NvtxCollector
from .ops.collector import OpsCollector
from .optimizers import OptimizerCollector
from .work.collector import WorkCollector
from .workers.collector import WorkerCollector

COLLECTORS: tuple[type[Collector], ...] = (
    ModuleCollector,
    BackwardCollector,
    CompiledCollector,
    FunctionCollector,
    WorkerCollector,
    CpuCollector,
    DebuggingCollector,
    MemoryCollector,
    OpsCollector,
    NvtxCollector,
    GpuCollector,
    WorkCollector,
    OptimizerCollector,
)
