"""The example in docs/how-it-works.md works as it says."""

import re
from pathlib import Path

import jobs

import lightning_treeprof as tp
from lightning_treeprof._run import run


def test_a_collector_brings_its_own_column(monkeypatch, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "how-it-works.md").read_text()
    example = {"__package__": "lightning_treeprof._collectors"}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    monkeypatch.setattr(run, "COLLECTORS", (*run.COLLECTORS, example["CpuTimeCollector"]))

    jobs.fit(jobs.Job(forward={1: 20}), options={"every_n_steps": 2})
    (report,) = tp.load(".")
    block = jobs.rows(report, tree="sampled")["training_step/blocks/1"]
    assert 0 < block["self_process_ms"] < block["process_ms"] < block["cpu_ms"]
    report.export("rows.csv")
    assert "self_process_ms" in (tmp_path / "rows.csv").read_text().splitlines()[0]
