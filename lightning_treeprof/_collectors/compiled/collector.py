from ..base import Collector


class CompiledCollector(Collector):
    pass
