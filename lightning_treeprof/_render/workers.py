"""The tables of the time inside dataloader workers."""

from collections.abc import Iterator, Sequence
from itertools import repeat

from .._analysis.loaders import waiting_pct, worker_trees
from .._analysis.views import call_items
from .._figures import number, plural
from .._record.model import Loader, Record, Tree, View
from .lines import Line, count, percent, table
from .outline import outline

# By default, the loader that is waited for most has a table from this share of the epoch; then the next.
_LEAST_PCTS = (5, 25)


def worker_tables(record: Record, view: View, sizes: Sequence[int]) -> Iterator[list[Line]]:
    """`sizes` are the most rows in each table. A view that asks for small rows gets every loader."""
    found = sorted(worker_trees(record), key=lambda pair: -waiting_pct(record, pair[0]))
    limits = repeat((0, 0)) if view.min_pct < View().min_pct else zip(_LEAST_PCTS, sizes, strict=False)
    for (loader, tree), (least_pct, max_lines) in zip(found, limits, strict=False):
        if waiting_pct(record, loader) >= least_pct:
            yield _table(loader, tree, view, max_lines)


def workers_title(loader: Loader, tree: Tree) -> str:
    batches = f"{tree.steps:,} timed {'batch' if tree.steps == 1 else 'batches'}"
    return f"In {plural(loader.workers, f'{loader.phase} worker')}, {batches}"


def _table(loader: Loader, tree: Tree, view: View, max_lines: int) -> list[Line]:
    body = []
    for item, label, depth in outline(
        call_items(tree), view, tree.step_ms, show_self=True, max_lines=max_lines
    ):
        ms = item.cpu.total
        body.append(([label, number(ms), percent(ms, tree.step_ms), count(item.calls) if depth else ""], ""))
    return table([workers_title(loader, tree), "ms/batch", "%", "calls"], body)
