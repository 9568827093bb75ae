"""Tensors outlive their step, so memory rises until the run dies."""

from collections.abc import Iterator

from ...._figures import quantity, spoken
from ...memory import ALLOCATED, RESIDENT, growth_of, leaking_row
from ...metrics import Metrics
from ..diagnosis import Diagnosis, Place
from ..wording import users

# Slower growth, such as that of a list of losses, takes days to matter.
_LEAST_BYTES_A_STEP = 20_000


def diagnose(metrics: Metrics) -> Iterator[Diagnosis]:
    record, tree = metrics.record, metrics.sampled or metrics.steps
    on_gpu = record.device_bytes is not None
    growth, row = (
        growth_of(record.memory_readings).get(ALLOCATED if on_gpu else RESIDENT),
        leaking_row(record),
    )
    # The process also grows as caches fill, so only tensors that were seen to stay are evidence there.
    if not (tree and growth and growth.is_notable and (on_gpu or row)):
        return
    if (per_step := growth.per_step or 0) < _LEAST_BYTES_A_STEP:
        return
    evidence = f"It rises by {quantity(per_step)} a step, and is at {quantity(growth.bytes)}"
    if record.device_bytes:
        peak = max(growth.bytes, record.peak_bytes or 0)
        evidence += f"; the GPU is full in about {max(0, record.device_bytes - peak) / per_step:,.0f} steps"
    title = "GPU memory grows" if on_gpu else "Memory grows"
    yield Diagnosis(
        "memory_growth",
        f"{title}: tensors stay from {spoken(row.name)[-32:]}" if row else f"{title} from step to step",
        f"{evidence}.",
        "Detach what you keep across steps, or keep only a sum of it.",
        Place.of(tree, tree.paths.index(row.path) if row and row.path in tree.paths else 0),
        None,
        users(row.source) if row else None,
    )
