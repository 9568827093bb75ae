"""The HTML page: one file, with its data, style and script inside."""

import html
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

from .._analysis.analysis import analyse
from .._analysis.loaders import worker_trees
from .._record.model import Record, Tree
from .header import header_lines, remarks
from .text import finding_title, spread_lines
from .workers import workers_title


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
    titles = {
        id(tree): f"{loader.name}: {workers_title(loader, tree)}" for loader, tree in worker_trees(record)
    }
    return {
        "epoch": record.epoch,
        "rank": record.rank,
        "phase": record.phase,
        "header": [line.text for line in header_lines(analysis)],
        "remarks": list(remarks(analysis)),
        "spread": [line.text for line in spread_lines(record.spread)] if record.spread else [],
        "step": analysis.steps and analysis.steps.step_ms,
        "parts": analysis.parts(record.phase),
        "findings": [
            finding.to_dict() | {"title": finding_title(finding), "flagged": finding.is_flagged}
            for finding in analysis.findings
        ],
        "trees": [
            _tree(tree) | {"title": titles.get(id(tree))}
            for tree in (*record.trees, *filter(None, [record.latest]))
        ],
    }


def _tree(tree: Tree) -> dict[str, Any]:
    rows = []
    for row, cuda_ns in zip(tree.rows, tree.self_cuda_ns, strict=True):
        about = row.op.shapes if row.op else row.class_name and row.class_name + " [compiled]" * row.compiled
        label = [row.name, row.kind, row.direction, row.module, about, row.source]
        rows.append([row.parent, *label, row.calls, row.self_ns, cuda_ns, row.part])
    return {"phase": tree.phase, "tree": tree.tree, "epoch": tree.epoch, "steps": tree.steps, "rows": rows}
