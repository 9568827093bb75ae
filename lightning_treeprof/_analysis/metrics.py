"""The headline figures of a record."""

from .._record.model import GPU_BOUND, STEP_HOOKS, Record, Tree
from .rows import module_tree

PARTS = ("data", "forward", "backward", "optimizer", "callbacks", "comm")
_PART_OF_KIND = {
    "data": "data",
    "backward": "backward",
    "optimizer": "optimizer",
    "callback": "callbacks",
    "comm": "comm",
}


def step_parts(record: Record, phase: str) -> dict[str, float]:
    """Host ms per step in each broad part of a step. A part that was not seen is left out."""
    steps = record.find(phase, "steps")
    if steps is None:
        return {}
    parts: dict[str, float] = {}
    owners: list[str | None] = []
    for row in steps.rows:
        part = owners[row.parent] if row.parent >= 0 else None
        if row.kind == "hook" and row.name in STEP_HOOKS:
            part = "forward"
        elif record.stage == "loop" and part is None and row.name.startswith("next("):
            part = "data"
        owners.append(part := _PART_OF_KIND.get(row.kind, part))
        if part is not None:
            parts[part] = parts.get(part, 0.0) + steps.ms(row.self_ns)
    # A plain loop has no step hook; its forward is known from the sampled steps.
    if "forward" not in parts and (sampled := record.find(phase, "sampled")):
        forward = [row.self_ns for row in sampled.rows if row.direction == "forward"]
        parts.update({"forward": sampled.ms(sum(forward))} if forward else {})
    return parts


def gpu_ms(tree: Tree | None) -> float | None:
    total = tree.cuda_ns[0] if tree else None
    return None if tree is None or total is None else tree.ms(total)


def gpu_busy(record: Record) -> float | None:
    """The held steps' GPU time over the mean of the ordinary steps."""
    steps, busy = record.find(record.phase, "steps"), gpu_ms(module_tree(record))
    if steps is None or busy is None or not steps.total_ns:
        return None
    return min(1.0, busy / steps.step_ms)


def is_gpu_bound(record: Record) -> bool:
    return (gpu_busy(record) or 0) > GPU_BOUND


def samples_per_s(tree: Tree | None) -> float | None:
    if tree is None or not tree.samples or not tree.total_ns:
        return None
    return tree.samples / tree.total_ns * 1e9
