from ..base import Collector


class MemoryCollector(Collector):
    pass
