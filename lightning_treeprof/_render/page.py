"""The HTML page: one file, with its data, style and script inside."""

import html
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

from .._analysis.analysis import analyse
from .._analysis.diagnoses.diagnosis import Place
from .._analysis.loaders import waiting_pct
from .._analysis.sums import Sum
from .._record.model import Loader, Record, Row, Tree, file_and_line
from .diagnoses import diagnosis_title, saving
from .header import header_lines, idle_lines, model_lines, remarks
from .sums import sum_evidence, sum_title, sums_heading
from .text import spread_lines

# Columns beside the times, for a tree that has them.
_AMOUNTS = {"memory": "self_peak_bytes", "FLOPs": "self_flops"}


def page(records: Sequence[Record]) -> str:
    # With `<` escaped, no name can end the script element. The script puts names in as text only.
    data = json.dumps([_report(record) for record in records], separators=(",", ":")).replace("<", "\\u003c")
    assets = resources.files(__package__) / "assets"
    text = (assets / "page.html").read_text("utf-8")
    for mark, name in (("/*STYLE*/", "page.css"), ("/*SCRIPT*/", "page.js")):
        text = text.replace(mark, (assets / name).read_text("utf-8"))
    return text.replace("/*DATA*/", data)


def framed(record: Record) -> str:
    """The page for a notebook, in a frame that keeps its style and script to itself."""
    return (
        '<iframe sandbox="allow-scripts" title="treeprof report" style="width:100%;height:860px;border:0" '
        f'srcdoc="{html.escape(page([record]))}"></iframe>'
    )


def _report(record: Record) -> dict[str, Any]:
    analysis = analyse(record)
    return {
        "epoch": record.epoch,
        "rank": record.rank,
        "phase": record.phase,
        "header": [line.text for line in header_lines(analysis)],
        "remarks": list(remarks(analysis)),
        "spread": [line.text for line in spread_lines(record.spread)] if record.spread else [],
        "step": analysis.steps and analysis.steps.step_ms,
        "parts": analysis.parts(record.phase),
        "diagnoses": [
            one.to_dict() | {"title": diagnosis_title(one), "saves": saving(one)}
            for one in analysis.diagnoses
        ],
        "heading": sums_heading(analysis),
        "sums": [_sum(one) for one in analysis.sums],
        "totals": [line.text for line in (*idle_lines(analysis), *model_lines(record))],
        "loaders": [_loader(record, loader) for loader in record.loaders],
        "trees": [_tree(tree) for tree in (*record.trees, *filter(None, [record.latest]))],
    }


def _sum(one: Sum) -> dict[str, Any]:
    place = Place.of(one.largest.tree, one.largest.index)._asdict()
    figures = {"ms": one.ms, "pct": one.pct, "flagged": one.is_flagged}
    return {"title": sum_title(one), "evidence": sum_evidence(one), **figures, **place}


def _loader(record: Record, loader: Loader) -> dict[str, Any]:
    settings = [f"num_workers={loader.workers}"]
    settings += [name for name in ("persistent_workers", "pin_memory") if getattr(loader, name)]
    return {
        "phase": loader.phase,
        "name": loader.name,
        "about": ", ".join(settings + ([file_and_line(loader.source)] if loader.source else [])),
        "batches": loader.batches,
        "pct": waiting_pct(record, loader),
    }


def _tree(tree: Tree) -> dict[str, Any]:
    rows = []
    for row, cuda_ns, is_fused in zip(tree.rows, tree.self_cuda_ns, tree.column("fused"), strict=True):
        label = [row.name, row.kind, row.direction, row.module, _about(tree, row, bool(is_fused)), row.source]
        rows.append([row.parent, *label, row.calls, row.self_ns, cuda_ns, row.part])
    amounts = {title: tree.columns[name] for title, name in _AMOUNTS.items() if any(tree.column(name))}
    identity = {"phase": tree.phase, "tree": tree.tree, "epoch": tree.epoch}
    return identity | {"steps": tree.steps, "rows": rows, "amounts": amounts}


def _about(tree: Tree, row: Row, is_fused: bool) -> str | None:
    """What stands beside a row's name."""
    if row.op:
        return row.op.shapes
    starts_compiled = row.compiled and not (row.parent >= 0 and tree.rows[row.parent].compiled)
    class_name = None if row.class_name == row.name else row.class_name
    words = [class_name, "[compiled]" * starts_compiled, "[fused]" * is_fused]
    if row.source and (row.kind in ("function", "logger") or tree.tree == "worker"):
        words.append(file_and_line(row.source))
    return " ".join(word for word in words if word) or None
