from ..base import Collector


class WorkCollector(Collector):
    pass
