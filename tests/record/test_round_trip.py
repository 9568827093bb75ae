"""Records of every format can be stored again in today's."""

import jobs
import pytest
from jobs import load

from lightning_treeprof._record import storage


@pytest.mark.parametrize("name", ["format-1", "format-1-gpu", "format-2", "format-2-gpu"])
def test_nothing_is_lost_in_todays_format(name, tmp_path):
    reports = load(jobs.HERE / "fixtures" / name)
    files = storage.ReportFiles(str(tmp_path), "fit", None, 0)
    for report in reports:
        files.add_record(report._record)
    assert reports
    assert (tmp_path / "fit-rank0.jsonl").read_bytes().startswith(b'{"treeprof":2,')
    assert load(tmp_path) == reports
