"""Reading stored reports."""

import copy
import json

import jobs
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jobs import load, rows, self_ms

import lightning_treeprof as tp
from lightning_treeprof._record import codec, storage

FIXTURE = jobs.HERE / "fixtures/format-1/fit-rank0.jsonl"
LINES = FIXTURE.read_bytes().splitlines() if FIXTURE.exists() else []


@pytest.fixture
def stored(tmp_path):
    def write(*parts):
        path = tmp_path / "fit-rank0.jsonl"
        path.write_bytes(b"".join(parts))
        return path

    return write


def test_format_1_loads_whole():
    """This fixture is never to change."""
    first, second = load(FIXTURE)
    assert (first.stage, first.epoch, second.epoch, first.rank, first.complete) == ("fit", 0, 1, 0, True)
    assert second.wall_s == pytest.approx(8 * 0.028 + 2 * 0.009)
    assert self_ms(second, tree="sampled") == {
        "data wait": 10,
        "training_step/blocks/1": 8,
        "backward/blocks/0": 6,
        "callbacks/Uploader.on_train_batch_end": 4,
    }
    assert rows(first, tree="ops")["training_step/stem"]["flops"] == 256
    assert [finding["name"] for finding in second.findings][:2] == ["data wait", "blocks.1 forward"]
    first.export("window.trace.json")
    assert [json.loads(codec.encode(report._record)) for report in (first, second)] == list(
        map(json.loads, LINES)
    )


def test_format_1_from_a_gpu_loads_whole():
    (report,) = load(jobs.HERE / "fixtures/format-1-gpu")
    assert rows(report, tree="sampled")["training_step/blocks/1"]["cuda_ms"] > 0
    assert "% busy" in str(report)


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: b"\n \n" + data.replace(b"\n", b"\n\n\t\n"),
        lambda data: data.rstrip(),
        lambda data: data + data,
        lambda data: b"\n".join(
            json.dumps(json.loads(x), sort_keys=True).encode() for x in data.splitlines()
        ),
    ],
)
def test_a_resaved_file_reads_the_same(stored, resave):
    assert load(stored(resave(FIXTURE.read_bytes()))) == load(FIXTURE)


@pytest.mark.parametrize("length", [3, 200])
def test_a_torn_line_is_skipped_even_after_a_resumed_run_appends(stored, length):
    path = stored(LINES[0], b"\n", LINES[1][:length])
    with pytest.warns(tp.TreeProfWarning, match="line 2: skipped a torn record"):
        assert len(load(path)) == 1
    storage.append_record(str(path), load(FIXTURE)[1]._record)
    with pytest.warns(tp.TreeProfWarning, match="line 2: skipped a torn record"):
        assert load(path) == load(FIXTURE)


def changed(**fields):
    return json.dumps({**json.loads(LINES[1]), **fields}).encode()


def with_rows(*table):
    return changed(trees=[{"phase": "train", "tree": "steps", "steps": 1, "rows": table}])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"epoch,loss", "not a line of JSON"),
        (lambda: b"\x89PNG\x00\xff", "not a line of JSON"),
        (lambda: LINES[1][:200] + b"\n" + LINES[1], "not a line of JSON"),
        (lambda: LINES[1] + b",", "Extra data"),
        (lambda: b'{"loss": 1}', "not a treeprof record"),
        (lambda: b"[" * 200_000, "nested too deeply"),
        (lambda: changed(treeprof=2), "format 2 is newer"),
        (lambda: changed(epoch="one"), "record.epoch must be an integer, got 'one'"),
        (lambda: changed(started=float("nan")), "record.started is out of range"),
        (lambda: with_rows([0, "step", "root", 1, 5]), "the parent of row 0 must come before it"),
        (lambda: with_rows([-1, "step", "root", 1, -5]), "-5 ns"),
        (lambda: with_rows(*([i - 1, "a", "region", 1, 1] for i in range(2_002))), "limit of 2,000 levels"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(stored, make, cause):
    path = stored(LINES[0], b"\n\n", make(), b"\n")
    with pytest.raises(tp.ReportError) as raised:
        tp.load(path)
    assert f"{path}, line 3: " in str(raised.value)
    assert cause in str(raised.value)


def test_limits_of_size(monkeypatch):
    monkeypatch.setattr(codec, "MAX_PATH_NAMES", 20)
    with pytest.raises(tp.ReportError, match="names in its paths; the limit is 20"):
        tp.load(FIXTURE)
    monkeypatch.setattr(codec, "MAX_ROWS", 10)
    with pytest.raises(tp.ReportError, match=r"line 1: .* the limit is 10"):
        tp.load(FIXTURE)
    monkeypatch.setattr(storage, "MAX_LINE_BYTES", 100)
    with pytest.raises(tp.ReportError, match="line 1: longer than the limit of 100 bytes"):
        tp.load(FIXTURE)


def test_what_load_finds(stored, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("not ours")
    assert tp.load(tmp_path) == []
    stored(
        LINES[1], b"\n", changed(run_id="older", started=1.0), b"\n", changed(notes=["newer"], later_key=1)
    )
    (tmp_path / "fit-rank0.txt").touch()
    older, newer = tp.load(tmp_path)
    assert (older.run_id, newer.notes) == ("older", ["newer"])
    assert tp.load("fit-rank0.txt") == [older, newer]
    with pytest.raises(FileNotFoundError, match="'nowhere'"):
        tp.load("nowhere")
    with pytest.raises(TypeError, match="got None"):
        tp.load(None)


def read_or_refuse(path):
    try:
        reports = tp.load(path)
    except tp.ReportError as error:
        assert f"{path}, line " in str(error)
        return
    for report in reports:
        assert str(report).startswith("treeprof")
        report.rows(), report.flat(total=True), report.findings, report._repr_html_()


FUZZ = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
VALUES = st.sampled_from([None, True, 0, -1, 1, 10**15, 10**40, 0.5, "", "x", "train", "ops", [], [[]], {}])


@pytest.mark.filterwarnings("ignore::lightning_treeprof.TreeProfWarning")
@FUZZ
@given(st.integers(0, 10**6), st.integers(0, 30), st.binary(max_size=6))
def test_fuzzed_bytes(stored, position, removed, inserted):
    position %= len(LINES[1])
    read_or_refuse(stored(LINES[1][:position], inserted, LINES[1][position + removed :]))


@FUZZ
@given(st.booleans(), st.lists(st.integers(0, 1000), min_size=1, max_size=6), VALUES)
def test_fuzzed_values(stored, from_gpu, route, value):
    line = (jobs.HERE / "fixtures/format-1-gpu/fit-rank0.jsonl").read_bytes() if from_gpu else LINES[1]
    holder = record = json.loads(line)
    for depth, turn in enumerate(route):
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        key = "trees" if not depth and turn % 2 else keys[turn % len(keys)]
        if depth + 1 == len(route) or not isinstance(holder[key], dict | list) or not holder[key]:
            break
        holder = holder[key]
    holder[key] = copy.deepcopy(value)
    read_or_refuse(stored(json.dumps(record).encode()))
