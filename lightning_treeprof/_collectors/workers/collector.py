from ..base import Collector


class WorkerCollector(Collector):
    pass
