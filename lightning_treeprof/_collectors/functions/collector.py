from ..base import Collector


class FunctionCollector(Collector):
    pass
