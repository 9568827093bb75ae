"""Everything that is concluded from one record. Renderers read this, and judge nothing themselves."""

from functools import cached_property, lru_cache

from .._record.model import Record
from .diagnoses.diagnosis import Diagnosis
from .diagnoses.ranking import Verdict, verdict_of
from .findings import Finding, findings_of
from .gpu_waits import GpuWaits, gpu_waits
from .metrics import Metrics
from .remarks import Remarks, remarks_of
from .sums import Sum, sums_of
from .weighing import busy_ms, is_unlike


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
    def sums(self) -> list[Sum]:
        return sums_of(self, self.findings)

    @property
    def unlike_sample_ms(self) -> float | None:
        """The step that the modules' times come from, if it was far slower than this epoch's steps."""
        steps, sampled = self.steps, self.sampled
        if not (steps and sampled):
            return None
        if sampled.gpu_steps:
            return sampled.ms(sampled.cuda_ns[0] or 0) if self.gpu_cap_ms else None
        return busy_ms(sampled) if is_unlike(busy_ms(sampled), steps.step_ms) else None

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
