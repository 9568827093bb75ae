"""Every collector. Observers are told of events in this order."""

from .backward import BackwardCollector
from .base import Collector
from .gpu.collector import GpuCollector
from .modules import ModuleCollector
from .nvtx import NvtxCollector
from .ops.collector import OpsCollector

COLLECTORS: tuple[type[Collector], ...] = (
    ModuleCollector,
    BackwardCollector,
    OpsCollector,
    NvtxCollector,
    GpuCollector,
)
