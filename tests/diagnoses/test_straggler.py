"""One rank that holds the others up. tests/run/test_distributed.py has real processes."""

import pytest
from jobs import Job, fit, loader
from msgspec.structs import replace

import lightning_treeprof as tp
from lightning_treeprof._analysis.spread import Summary, spread_of, summarize

pytestmark = pytest.mark.usefixtures("delays_are_work")


@pytest.fixture
def ranks(clock):
    def make(*delays):
        """Rank 0's report. The ranks run one after another, so each has the slowest one's wait planted."""
        records = []
        for rank, (block_ms, data_ms) in enumerate(delays):
            wait_ms = max(map(sum, delays)) - block_ms - data_ms
            model = Job(3, {0: 10, 1: block_ms}, {0: wait_ms})
            record = fit(model, loader(12, ms=data_ms))[-1]._record
            records.append(replace(record, rank=rank, world_size=len(delays)))
        summaries = [Summary.from_bytes(summarize(record).to_bytes()) for record in records]
        return tp.Report(replace(records[0], spread=spread_of(summaries, len(delays))))

    return make


def test_a_rank_with_a_slow_module(ranks):
    first = ranks((0, 0), (0, 0), (30, 0)).diagnoses[0]
    assert first["title"] == "Rank 2 holds the others up in blocks.1 forward"
    assert (first["cause"], first["gain_pct"]) == ("straggler", pytest.approx(75))
    assert "jobs.py" in first["source"]


def test_rank_0_with_slow_data_has_one_diagnosis(ranks):
    (found,) = ranks((0, 30), (0, 0), (0, 0)).diagnoses
    assert (found["cause"], found["path"]) == ("straggler", ("step", "data wait"))


def test_ranks_that_are_alike(ranks):
    assert ranks((10, 0), (10.5, 0)).diagnoses == []
