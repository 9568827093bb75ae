"""The interruptions of an epoch that are worth a remark."""

from typing import NamedTuple

from .._record.model import Compilation, Record, SlowStep


class Pauses(NamedTuple):
    calls: int
    ns: int
    longest_ns: int


class Remarks(NamedTuple):
    slow_steps: tuple[SlowStep, ...]
    garbage_collection: Pauses | None
    compile_ns: int
    late_compilations: list[Compilation]


def remarks_of(record: Record) -> Remarks:
    rows = [row for tree in record.trees if tree.tree == "steps" for row in tree.rows]
    gc = [row for row in rows if row.kind == "gc"]
    longest_ns = max((row.max_ns or 0 for row in gc), default=0)
    pauses = Pauses(sum(row.calls for row in gc), sum(row.self_ns for row in gc), longest_ns)
    return Remarks(
        record.slow_steps[:3],
        pauses if longest_ns >= 10e6 or pauses.ns > 0.01 * record.wall_ns else None,
        sum(row.self_ns for row in rows if row.kind == "compile"),
        list(filter(_is_late, record.compilations))[:5],
    )


def _is_late(compilation: Compilation) -> bool:
    """Compiling is expected in warm-up. Older records add its first compilations to its later ones."""
    is_in_training = compilation.phase == "train" and compilation.step > 0
    return compilation.steps == 1 and compilation.phase != "warmup" and (compilation.again or is_in_training)
