"""The worker tree in the text, the flat table and exports."""

import csv
from pathlib import Path

import jobs
import pytest
import worker_jobs
from msgspec.structs import replace
from torch.utils.data import DataLoader
from worker_jobs import Images, Slow

import lightning_treeprof as tp
from lightning_treeprof._cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


@pytest.fixture
def report(clock, monkeypatch):
    monkeypatch.setattr(worker_jobs, "wait", jobs.delay)
    with tp.profile(dirpath="run") as profile:
        for dataset in (Images(6), Images(2, Slow(4))):
            for _ in DataLoader(dataset, 2, num_workers=1, multiprocessing_context="fork"):
                jobs.delay(10)
                profile.step()
    return profile.report


def waiting(report, *shares):
    record = report._record
    pairs = zip(record.loaders, shares, strict=True)
    loaders = tuple(replace(loader, wait_ns=round(share * record.wall_ns)) for loader, share in pairs)
    return tp.Report(replace(record, loaders=loaders))


def test_the_text_shows_the_loaders_that_were_waited_for(report):
    assert "worker" not in str(waiting(report, 0.02, 0))
    text = str(waiting(report, 0.5, 0.1))
    assert "Images #2" not in text
    lines = [" ".join(line.split()) for line in text.splitlines()]
    start = lines.index("In 1 train worker, 4 timed batches ms/batch % calls")
    assert lines[start + 1 : start + 4] == ["Images 13.0 100", "└─ fetch 13.0 100 1", "└─ Compose 13.0 100 2"]
    assert str(waiting(report, 0.5, 0.3)).count("ms/batch") == 2


def test_every_loader_shows_on_request(report, capsys):
    capsys.readouterr()
    main(["show", "run", "--min-pct", "0"])
    assert capsys.readouterr().out.count("ms/batch") == 2


def test_flat_tables_and_exports_have_every_loader(report):
    totals = {entry["name"]: entry["total_ms"] for entry in report.flat(tree="worker", group_by="class")}
    batches = {row["path"][0]: row["steps"] for row in report.rows() if row["tree"] == "worker"}
    assert totals["Slow"] == pytest.approx(7 * batches["Images"] + 8 * batches["Images #2"])
    report.export("stacks.folded", tree="worker")
    assert "Images #2;fetch;Slow" in Path("stacks.folded").read_text()
    report.export("rows.csv")
    rows = csv.DictReader(Path("rows.csv").read_text().splitlines())
    assert "Images / fetch / Compose / Blur" in [row["path"] for row in rows if row["tree"] == "worker"]


def test_the_text_still_fits_a_screen(clock, monkeypatch):
    monkeypatch.setattr(worker_jobs, "wait", jobs.delay)
    model = jobs.Job(blocks=40, forward={index: 1 + index**2 / 50 for index in range(40)})
    batches = DataLoader(Images(6), 2, num_workers=1, multiprocessing_context="fork")
    [report] = jobs.fit(model, batches)
    text = str(waiting(report, 0.5))
    assert "Modules" in text
    assert "ms/batch" in text
    assert len(text.splitlines()) <= 44
