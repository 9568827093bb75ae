"""The HTML page: one file, with its data, style and script inside."""

import html
import json
from collections.abc import Sequence
from typing import Any

from .._analysis.analysis import analyse
from .._record.model import Record, Tree
from .header import header_lines, remarks
from .text import finding_title, spread_lines


def page(records: Sequence[Record]) -> str:
    from importlib import resources  # Slow to import, and only this export needs it.

    # With `<` escaped, no name can end the script element. The script puts names in as text only.
    data = json.dumps([_report(record) for record in records], separators=(",", ":")).replace("<", "\\u003c")
    assets = resources.files(__package__) / "assets"
    head, tail = (
        (assets / "page.html").read_text("utf-8")
        .replace("/*STYLE*/", (assets / "page.css").read_text("utf-8"))
        .replace("/*SCRIPT*/", (assets / "page.js").read_text("utf-8"))
        .split("/*DATA*/")
    )  # fmt: skip
    return head + data + tail


def framed(record: Record) -> str:
    """The page for a notebook, in a frame that keeps its style and script to itself."""
    return (
        '<iframe sandbox="allow-scripts" title="treeprof report" style="width:100%;height:860px;border:0" '
        f'srcdoc="{html.escape(page([record]))}"></iframe>'
    )


def _report(record: Record) -> dict[str, Any]:
    analysis = analyse(record)
    spread = spread_lines(record.spread) if record.spread else []
    return {
        "epoch": record.epoch,
        "rank": record.rank,
        "phase": record.phase,
        "header": [line.text for line in header_lines(analysis)],
        "remarks": list(remarks(analysis)),
        "spread": [line.text for line in spread],
        "step": analysis.steps and analysis.steps.step_ms,
        "parts": analysis.parts(record.phase),
        "findings": [
            {key: finding.to_dict()[key] for key in ("ms", "pct", "evidence", "path", "tree", "clock")}
            | {"title": finding_title(finding), "flagged": finding.is_flagged}
            for finding in analysis.findings
        ],
        "trees": [_tree(tree) for tree in (*record.trees, *filter(None, [record.latest]))],
    }


def _tree(tree: Tree) -> dict[str, Any]:
    rows = [
        [
            row.parent,
            row.name,
            row.kind,
            row.direction,
            row.module,
            row.op.shapes if row.op else row.class_name and row.class_name + " [compiled]" * row.compiled,
            row.source,
            row.calls,
            row.self_ns,
            cuda_ns,
        ]
        for row, cuda_ns in zip(tree.rows, tree.self_cuda_ns, strict=True)
    ]
    return {"phase": tree.phase, "tree": tree.tree, "epoch": tree.epoch, "steps": tree.steps, "rows": rows}
