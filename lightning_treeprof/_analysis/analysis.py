"""Everything that is concluded from one record. Renderers read this, and judge nothing themselves."""

from functools import cached_property, lru_cache

from .._record.model import Record
from .diagnoses.diagnosis import Diagnosis
from .diagnoses.ranking import Verdict, verdict_of
from .findings import Finding, findings_of
from .gpu_waits import GpuWaits, gpu_waits
from .metrics import Metrics
from .remarks import Remarks, remarks_of


class Analysis(Metrics):
    @cached_property
    def _verdict(self) -> Verdict:
        return verdict_of(self)

    @property
    def diagnoses(self) -> list[Diagnosis]:
        return self._verdict.diagnoses

    @property
    def notes(self) -> list[str]:
        return [*self.record.notes, *self._verdict.notes]

    @cached_property
    def findings(self) -> list[Finding]:
        return findings_of(self)

    @cached_property
    def gpu_waits(self) -> GpuWaits | None:
        return gpu_waits(self)

    @cached_property
    def remarks(self) -> Remarks:
        return remarks_of(self.record)


@lru_cache(maxsize=1)
def analyse(record: Record) -> Analysis:
    """The outputs of one epoch ask in turn, and share the answer."""
    return Analysis(record)
