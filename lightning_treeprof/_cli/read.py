"""The commands that read reports. None imports torch."""

import sys
from argparse import Namespace

from .._analysis import compare as comparing
from .._analysis.analysis import analyse
from .._analysis.flat import flat
from .._analysis.pool import pooled
from .._analysis.rows import pick_tree
from .._options import make_view
from .._output import terminal
from .._record import storage
from .._record.model import Record, View
from .._render import exports, tables
from .._render.comparison import comparison_lines, signed, step_line
from .._render.header import header_lines
from .._render.lines import Line, number, plural, printable
from .._render.text import report_lines
from .runs import Run

# A page with every rank of a large job would not open. It still shows the spread over all.
_RANKS_IN_A_PAGE = 16


def _ranks(arguments: Namespace) -> range | None:
    return None if arguments.rank is None else range(arguments.rank, arguments.rank + 1)


def show(arguments: Namespace) -> int:
    run = Run(arguments.run, arguments.stage)
    record = run.select(arguments.epoch, _ranks(arguments), last=True, spread=True)[-1]
    stored = record.view
    view = make_view(
        stored.depth if arguments.depth is None else arguments.depth,
        stored.min_pct if arguments.min_pct is None else arguments.min_pct,
        arguments.sort or stored.sort_by,
    )
    if arguments.flat or arguments.group_by:
        lines = [*header_lines(analyse(record)), Line(""), *_flat(record, view, arguments)]
    elif arguments.focus is not None:
        lines = [*header_lines(analyse(record)), *_focused(record, view, arguments.focus)]
    else:
        lines = report_lines(record, view)
    terminal.show(lines)
    return 0


def _flat(record: Record, view: View, arguments: Namespace) -> list[Line]:
    if arguments.focus is not None:
        raise ValueError(f"--focus {arguments.focus!r} applies to trees; leave out --flat and --group-by")
    tree = pick_tree(record)
    if tree is None:
        raise ValueError(f"epoch {record.epoch} has no {record.phase} steps")
    entries = flat(
        record, group_by=arguments.group_by or "name", sort_by=view.sort_by, limit=arguments.limit,
        top_level=arguments.top_level, total=True, phase=None, tree=None, clock=None,
    )  # fmt: skip
    return tables.flat_table(entries, f"ms over {plural(tree.steps, 'step')} ({tree.tree})")


def _focused(record: Record, view: View, focus: str) -> list[Line]:
    sampled, ops = record.module_tree, record.find(record.phase, "ops")
    sections = [
        tables.modules_table(record, sampled, view, focus) if sampled else [],
        tables.ops_table(ops, view, focus) if ops else [],
    ]
    if not any(sections):
        known = dict.fromkeys(row.module for row in (sampled.rows if sampled else ()) if row.module)
        examples = f"; it has {', '.join(map(str, list(known)[:5]))}, ..." if known else ""
        raise ValueError(f"--focus must name a module of epoch {record.epoch}, got {focus!r}{examples}")
    return [line for section in sections if section for line in (Line(""), *section)]


def _runs(arguments: Namespace) -> tuple[Run, Run]:
    before = Run(arguments.before, arguments.stage)
    return before, Run(arguments.after, arguments.stage) if arguments.after else before


def _sides(runs: tuple[Run, Run], arguments: Namespace) -> list[Record]:
    epochs = (arguments.epoch if e is None else e for e in (arguments.before_epoch, arguments.after_epoch))
    return [pooled(run.select(epoch, _ranks(arguments))) for run, epoch in zip(runs, epochs, strict=True)]


def diff(arguments: Namespace) -> int:
    if arguments.after is None and arguments.before_epoch is None and arguments.after_epoch is None:
        arguments.before_epoch, arguments.after_epoch = -2, -1
    terminal.show(comparison_lines(comparing.compare(*_sides(_runs(arguments), arguments)), arguments.limit))
    return 0


def check(arguments: Namespace) -> int:
    runs = _runs(arguments)
    damage = []
    for name, run in zip(("BEFORE", "AFTER"), runs, strict=True):
        run.archive.verify()
        if skipped := run.archive.skipped:
            amount, file = plural(len(skipped), "damaged record"), min(skipped)[0]
            note = f"This leaves out {amount} of {name}, first in {file}."
            damage.append(Line(printable(note), "yellow"))
    before, after = _sides(runs, arguments)
    comparison = comparing.compare(before, after)
    comparing.refuse_unlike(before, after)
    limit = arguments.max_regression
    if comparing.regression(comparison) <= limit:
        verdict = f"PASS: the step is not slower by more than {100 * limit:g}%, allowing for noise."
        lines = [Line(verdict, "green"), *damage, step_line(comparison)]
        if (drift := comparing.drift(comparison)) > 1 + limit / 2:
            lines.append(
                Line(f"Most rows are {drift - 1:.0%} slower alike; that is put down to the machine.")
            )
        terminal.show(lines)
        return 0
    lines = [Line(f"FAIL: the step is slower by more than {100 * limit:g}%, allowing for noise.", "red")]
    if worst := comparing.culprit(comparison):
        figures = f"{number(worst.before_ms)} -> {number(worst.after_ms)} ms a step ({signed(worst.ms)})"
        lines.append(Line(f"Most of it is in {printable(worst.name)}: {figures}."))
    terminal.show([*lines, *damage, *comparison_lines(comparison, 5)])
    return 1


def export(arguments: Namespace) -> int:
    name = arguments.format or (exports.format_of(arguments.output) if arguments.output else "json")
    most = _RANKS_IN_A_PAGE if name == "html" else sys.maxsize
    ranks = _ranks(arguments) or (None if name in ("folded", "chrome") else range(most))
    run = Run(arguments.run, arguments.stage)
    records = run.select(arguments.epoch, ranks, spread=name in ("html", "text"))
    if name == "html" and arguments.rank is None and records[0].world_size > most:
        note = f"the page has the trees of ranks 0 to {most - 1}; --rank picks another"
        print(f"treeprof: {note}", file=sys.stderr)
    text = exports.export(records, name, clock=arguments.clock)
    if arguments.output in (None, "-"):
        sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
    else:
        storage.write_text(arguments.output, text)
    return 0
