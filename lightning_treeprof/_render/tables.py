"""The tables of a text report."""

from collections.abc import Sequence
from typing import Any

from .._analysis.analysis import Analysis
from .._analysis.flat import costliest_operators
from .._analysis.rows import shown_columns
from .._analysis.views import Item, call_items, module_items, outermost
from .._record.model import Record, Tree, View
from .lines import ABSENT, Line, count, number, percent, plural, quantity, table
from .outline import outline

_TITLES = {"val": "Validation", "warmup": "Warm-up", "sanity": "Sanity check"}


def phase_title(phase: str) -> str:
    return _TITLES.get(phase, phase.capitalize())


def steps_table(analysis: Analysis, tree: Tree, view: View, room: int = 12) -> list[Line]:
    title, unit = f"{phase_title(tree.phase)}, all {plural(tree.steps, 'step')}", "ms/step"
    if tree.phase == "between":
        title, unit = "Between batches", "ms"
    elif tree.tree == "thread":
        title = "Other threads, not in the sums"
    elif tree.phase == analysis.record.phase and analysis.is_gpu_bound:
        title += " (host; includes waiting for the GPU)"
    roots = call_items(tree)
    body = [
        ([label, number(item.cpu.total), percent(item.cpu.total, tree.step_ms), _calls(item, depth)], "")
        for item, label, depth, _ in outline(roots, view, tree.step_ms, show_self=True, room=room)
    ]
    return table([title, unit, "%", "calls"], body)


def _calls(item: Item, depth: int) -> str:
    is_group = item.row is not None and item.row.kind == "callback" and not item.calls
    return count(sum(child.calls for child in item.children) if is_group else item.calls) if depth else ""


def modules_table(record: Record, tree: Tree, view: View, focus: str | None = None) -> list[Line]:
    roots = module_items(tree, record.model, hook_is_root=not record.model_has_row)
    roots = roots if focus is None else outermost(roots, [focus])
    if not roots:
        return []
    on_gpu = bool(tree.gpu_steps)
    has_memory = any(amount is not None for amount in tree.columns.get("left_bytes", ()))
    whole_ms = sum(root.lead(on_gpu).total for root in roots)
    noun = "sampled step" if tree.phase == record.phase else f"sampled {tree.phase} step"
    title = f"Modules, {plural(tree.steps, noun)}"
    title += "" if tree.epoch == record.epoch else f" of epoch {tree.epoch}"
    heading = [title, "CUDA" if on_gpu else "total", "%", "forward", "backward", "self"]
    heading += ["CPU"] * on_gpu + ["keeps"] * has_memory + ["calls"]
    body = []
    for item, label, _, is_rest in outline(roots, view, whole_ms, on_gpu=on_gpu, tidy=True, room=16):
        lead = item.cuda if on_gpu else item.cpu
        cells = [label, *[ABSENT] * 5]
        if lead is not None:
            own = "" if is_rest or not item.calls else ABSENT if item.own_cuda_absent else number(lead.own)
            backward = number(lead.backward) if lead.backward else ""
            cells[1:] = number(lead.total), percent(lead.total, whole_ms), number(lead.forward), backward, own
        cells += [number(item.cpu.total)] * on_gpu
        cells += ["" if item.left_bytes is None else quantity(item.left_bytes)] * has_memory
        body.append(([*cells, count(item.calls)], ""))
    return table(heading, body)


def ops_table(tree: Tree, view: View, focus: str | None = None) -> list[Line]:
    on_gpu = bool(tree.gpu_steps)
    roots = call_items(tree)
    roots = roots if focus is None else outermost(roots, [focus])
    whole_ms = sum(root.lead(on_gpu).total for root in roots)
    columns = shown_columns(tree)
    flops, allocated = columns.get("flops"), columns.get("cuda_alloc_bytes" if on_gpu else "cpu_alloc_bytes")
    heading = [f"Operators, {plural(tree.steps, f'{tree.phase} step')}", "CUDA" if on_gpu else "CPU", "%"]
    heading += ["CPU" if on_gpu else "self", "calls"]
    heading += ["FLOP/s"] * bool(flops) + ["allocated"] * bool(allocated)
    body = []
    for item, label, _, _ in outline(roots, view, whole_ms, on_gpu=on_gpu, room=14):
        total = item.lead(on_gpu).total
        op = item.row and item.row.op
        cells = [
            f"{label} {op.shapes}" if op and op.shapes else label,
            number(total),
            percent(total, whole_ms),
        ]
        cells += [
            "" if op and op.kernel else number(item.cpu.total if on_gpu else item.cpu.own),
            count(item.calls),
        ]
        if flops:
            done = flops[item.index]
            cells.append(quantity(done / total * 1e3, "") if done and total else "")
        if allocated:
            cells.append(quantity(allocated[item.index]))
        body.append((cells, ""))
    return table(heading, body) if body else []


def top_ops_table(tree: Tree) -> list[Line]:
    on_gpu = bool(tree.gpu_steps)
    whole_ms = tree.ms(tree.cuda_ns[0] or 0) if on_gpu else tree.step_ms
    body = [
        ([f"{name}, most in {place}", number(ms), percent(ms, whole_ms), count(calls)], "")
        for name, place, ms, calls in costliest_operators(tree)[:8]
    ]
    heading = ["Costliest operators", "CUDA" if on_gpu else "self CPU", "%", "calls"]
    return table(heading, body) if body else []


def flat_table(entries: Sequence[dict[str, Any]], title: str) -> list[Line]:
    has_gpu = any(entry["cuda_total_ms"] is not None for entry in entries)
    columns = ["total", "self", "min", "max", "mean"] + ["cuda_total", "cuda_self"] * has_gpu
    heading = [
        title,
        "calls",
        *(c.replace("cuda_total", "CUDA").replace("cuda_self", "self CUDA") for c in columns),
        "%",
    ]
    body = []
    for entry in entries:
        detail = entry.get("shapes") or entry.get("thread") or next(iter(entry.get("stack") or ()), None)
        name = f"{entry['name']}  {detail}" if detail else entry["name"]
        figures = (number(entry[f"{column}_ms"]) for column in columns)
        body.append(([name, count(entry["calls"]), *figures, percent(entry["share"], 1)], ""))
    return table(heading, body, room=120)
