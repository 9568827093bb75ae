"""The figures of a record that every judgement starts from."""

from typing import get_args

from .._record.model import GPU_BOUND, Part, Record, Tree
from .costs import CPU, CUDA, Costs, costs_of
from .weighing import most_gpu_ms

PARTS: tuple[Part, ...] = get_args(Part)


class Metrics:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.steps = steps = record.find(record.phase, "steps")
        self.sampled = sampled = record.module_tree
        gpu_ns = sampled.cuda_ns[0] if sampled else None
        self.gpu_ms = sampled.ms(gpu_ns) if sampled and gpu_ns is not None else None
        self.gpu_cap_ms = most_gpu_ms(record, self.gpu_ms or 0.0)
        self.gpu_ms = self.gpu_cap_ms or self.gpu_ms
        # The sampled steps' GPU time over the mean of the ordinary steps.
        self.gpu_busy: float | None = None
        if steps and steps.total_ns and self.gpu_ms is not None:
            self.gpu_busy = min(1.0, self.gpu_ms / steps.step_ms)
        self.is_gpu_bound = (self.gpu_busy or 0) > GPU_BOUND
        self.clock = CUDA if self.is_gpu_bound else CPU

    def costs(self, clock: str) -> Costs:
        return costs_of(self.steps, self.sampled, clock, self.gpu_cap_ms if clock == CUDA else None)

    def parts(self, phase: str) -> dict[str, float]:
        """Host ms per step in each broad part of a step. A part that was not seen is left out."""
        steps = self.record.find(phase, "steps")
        if steps is None:
            return {}
        parts: dict[str, float] = {}
        for row, part in zip(steps.rows, steps.parts, strict=True):
            if part is not None:
                parts[part] = parts.get(part, 0.0) + steps.ms(row.self_ns)
        # A plain loop has no step hook; its forward is known from the sampled steps.
        if "forward" not in parts and (sampled := self.record.find(phase, "sampled")):
            forward = [row.self_ns for row in sampled.rows if row.direction == "forward"]
            parts.update({"forward": sampled.ms(sum(forward))} if forward else {})
        return parts


def samples_per_s(tree: Tree) -> float | None:
    return tree.samples / tree.total_ns * 1e9 if tree.samples and tree.total_ns else None
