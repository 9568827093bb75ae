"""What a new collector or a later release can put in a record, with no edit here."""

import csv
import os

import pytest
from msgspec.structs import replace

import lightning_treeprof as tp
from lightning_treeprof._analysis.compare import Comparison
from lightning_treeprof._analysis.history import History
from lightning_treeprof._analysis.pool import pooled
from lightning_treeprof._analysis.scalars import Scalars
from lightning_treeprof._analysis.spread import spread_of, summarize
from lightning_treeprof._record.model import Record, Row, Tree
from lightning_treeprof._record.storage import ReportFiles

MS = 1_000_000


def record(*rows, epoch=0, rank=0, **columns):
    table = (Row(-1, "step", "root", 2, 0), *(rows or [Row(0, "work", "region", 2, 8 * MS)]))
    trees = Tree("train", "steps", 2, table, epoch, columns=columns), Tree("val", "steps", 1, table, epoch)
    return Record("fit", "run", epoch, rank, True, 1.0, trees)


def stored(record):
    ReportFiles(os.getcwd(), "fit", None, 0).add_record(record)
    return tp.load(".")[-1]


def test_a_new_column_is_stored_shown_and_exported():
    report = stored(record(self_limit_ns=(2 * MS, 4 * MS), self_moved_bytes=(None, 10), peak_bytes=(7, None)))
    keys = ("limit_ms", "self_limit_ms", "moved_bytes", "self_moved_bytes", "peak_bytes", "flops")
    assert [[row[key] for key in keys] for row in report.rows()] == [
        [3, 1, 5, None, 7, None],
        [2, 2, 5, 5, None, None],
        [None] * 6,
        [None] * 6,
    ]
    report.export("rows.csv")
    with open("rows.csv", newline="") as file:
        assert [row["limit_ms"] for row in csv.DictReader(file)] == ["3.0", "2.0", "", ""]


def test_a_new_column_is_pooled_over_the_epochs_that_measured_it():
    first, last = record(self_hits=(None, 4), peak=(1, 1)), record(self_hits=(None, 8), peak=(2, None))
    root, work = tp.Report(pooled([first, record(), last])).rows()
    assert (root["self_hits"], root["hits"], work["self_hits"]) == (None, 3, 3)
    assert (root["peak"], work["peak"]) == (2, 1)


def test_a_later_releases_kinds_and_parts_load():
    report = stored(record(Row(0, "CSVLogger", "logger", 2, 8 * MS, part="logging")))
    assert (report.findings[0]["kind"], report.findings[0]["ms"]) == ("logger", 4)


def test_parts_come_from_the_rows_and_not_their_names():
    rows = [
        Row(0, "anything", "region", 2, 2 * MS, part="data"),
        Row(1, "decode", "region", 2, 4 * MS),
        Row(0, "next(layers)", "region", 2, 20 * MS),
        Row(0, "training_step", "hook", 2, 20 * MS),
    ]
    scalars = Scalars().of(record(*rows))
    assert scalars["treeprof/train/data_ms"] == 3
    assert "treeprof/train/forward_ms" not in scalars


def test_rows_that_read_alike_are_not_mixed_up():
    def epoch(number, nested_ms):
        rows = Row(0, "a > b", "region", 2, 8 * MS), Row(0, "a", "region", 2, 0)
        return record(*rows, Row(2, "b", "region", 2, 2 * nested_ms * MS), epoch=number)

    history = History()
    history.remember(epoch(0, 1))
    findings = tp.Report(history.complete(epoch(1, 9))).findings
    assert [(f["path"], f["previous_ms"]) for f in findings] == [
        (("step", "a", "b"), 1),
        (("step", "a > b"), 4),
    ]


def test_a_renamed_model_is_still_compared_with_itself():
    before = record(Row(0, "Net", "module", 2, 8 * MS, direction="forward", module=""))
    after = record(replace(before.trees[0].rows[1], name="Renamed"))
    assert [(change.name, change.ms) for change in Comparison(before, after).rows] == [("Renamed forward", 0)]


@pytest.mark.parametrize(("kind", "is_blamed"), [("region", True), ("sync", False)])
def test_waiting_for_its_own_gpu_makes_no_rank_a_straggler(kind, is_blamed):
    ranks = [record(Row(0, "wait", kind, 2, ms * MS), rank=rank) for rank, ms in enumerate((2, 2, 80))]
    assert (spread_of(map(summarize, ranks), 3).straggler is not None) == is_blamed
