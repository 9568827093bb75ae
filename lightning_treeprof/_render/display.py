"""`profile.display()`: totals, and the call tree coloured by depth."""

from collections.abc import Sequence

from .._analysis.analysis import analyse
from .._analysis.views import Item, call_items, filtered, outermost
from .._record.model import Record, Tree, View
from .header import header_lines, remarks
from .lines import ABSENT, Line, count, number, percent, plural, table
from .outline import outline
from .tables import phase_title
from .text import report_lines, wrapped

_COLORS = ("magenta", "cyan", "green", "yellow", "blue", "red")
_ORDER = ("steps", "sampled", "ops", "thread")


def display_lines(
    record: Record,
    view: View,
    allow: Sequence[str] | None,
    block: Sequence[str] | None,
    roots: Sequence[str] | None,
) -> list[Line]:
    if not record.trees:
        return report_lines(record)
    analysis = analyse(record)
    lines = header_lines(analysis)
    trees = [tree for tree in record.trees if tree.phase == record.phase or tree.tree in ("ops", "thread")]
    if (sampled := record.find(record.phase, "sampled")) is None:
        trees += filter(None, [record.latest])
    elif (steps := record.find(record.phase, "steps")) and steps.steps <= sampled.steps:
        trees.remove(steps)
    for tree in sorted(trees or record.trees, key=lambda tree: _ORDER.index(tree.tree)):
        items = call_items(tree)
        items = filtered(items if roots is None else outermost(items, roots), allow, block)
        if items:
            lines += [Line(""), *_tree_table(record, tree, items, view)]
    notes = [line for remark in remarks(analysis) for line in wrapped(remark, "dim")]
    return [*lines, Line(""), *notes] if notes else lines


def _tree_table(record: Record, tree: Tree, items: list[Item], view: View) -> list[Line]:
    on_gpu = bool(tree.gpu_steps)
    cpu_ms = tree.step_ms
    cuda_ms = tree.ms(tree.cuda_ns[0] or 0)
    title = {"ops": "Operators", "thread": "Other threads"}.get(tree.tree, phase_title(tree.phase))
    title += f", {plural(tree.steps, 'sampled step' if tree.tree == 'sampled' else 'step')}"
    title += "" if tree.epoch == record.epoch else f" of epoch {tree.epoch}"
    totals = f"CPU {number(cpu_ms * tree.steps)} ms" + f", CUDA {number(cuda_ms * tree.steps)} ms" * on_gpu
    heading = ["ms: total, average a call, percent"]
    for name in ("self CPU", "CPU", "self CUDA", "CUDA")[: 4 if on_gpu else 2]:
        heading += [name, "avg", "%"]
    body = []
    for item, label, depth, _ in outline(items, view, cuda_ms if on_gpu else cpu_ms, on_gpu=on_gpu):
        figures: list[tuple[float | None, float]] = [(item.cpu.own, cpu_ms), (item.cpu.total, cpu_ms)]
        if on_gpu:
            own = None if item.cuda is None or item.own_cuda_absent else item.cuda.own
            figures += [(own, cuda_ms), (item.cuda.total if item.cuda else None, cuda_ms)]
        cells = [label]
        for ms, whole in figures:
            average = number(ms / item.calls) if ms is not None and item.calls else ""
            cells += [ABSENT if ms is None else number(ms * tree.steps), average, percent(ms, whole)]
        body.append(([*cells, count(round(item.calls * tree.steps))], _COLORS[depth % len(_COLORS)]))
    return [
        Line(f"{title}: {totals}", "bold"),
        *table([*heading, "calls"], body, room=140 if on_gpu else 100),
    ]
