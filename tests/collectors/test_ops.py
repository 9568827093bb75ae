"""Operator windows, the flat view and the exports."""

import csv
import json
from collections import Counter

import jobs
import pytest
import torch
from jobs import WIDTH, Job, Net, fit, loader, rows, train_step

import lightning_treeprof as tp
from lightning_treeprof import _torch_private as torch_private


def profiled(**options):
    model = Net(blocks=2)
    with tp.profile(model, ops=tp.Ops(0, 1, **options)) as prof:
        train_step(model)
    jobs.assert_adds_up(prof.report)
    return prof.report


def test_operators_hang_under_their_modules_and_stay_out_of_the_means():
    (report,) = fit(Job(), loader(10), options={"ops": tp.Ops(4, 7), "every_n_steps": 1})
    ops = rows(report, tree="ops")
    forward = ops["training_step/blocks/1/linear/aten::linear/aten::addmm"]
    assert (forward["kind"], forward["calls"], forward["steps"], forward["direction"]) == (
        "op",
        3,
        3,
        "forward",
    )
    assert forward["cuda_ms"] is forward["flops"] is forward["cpu_alloc_bytes"] is None
    node = "autograd::engine::evaluate_function: AddmmBackward0/AddmmBackward0"
    assert ops[f"backward/blocks/1/linear/{node}/aten::mm"]["calls"] == 6
    assert ops["training_step/blocks/1"]["calls"] == 3
    assert any(path.startswith("optimizer/aten::") for path in ops)
    assert [
        rows(report, *where)[""]["steps"] for where in (("probed",), ("train",), ("train", "sampled"))
    ] == [3, 5, 5]
    assert "Operators, 3 train steps" in str(report)
    assert ", most in " in str(report).partition("Costliest operators")[2]


def test_counts_and_times_agree_with_torchs_own_table(monkeypatch):
    profiles, raw_events = [], torch_private.raw_events
    monkeypatch.setattr(torch_private, "raw_events", lambda p: profiles.append(p) or raw_events(p))
    (report,) = fit(options={"ops": tp.Ops(2, 6)})
    ours = {entry["name"]: entry for entry in report.flat()}
    theirs = [entry for entry in profiles[0].key_averages() if entry.key.startswith("aten::")]
    assert len(theirs) > 20
    for entry in theirs:
        assert ours[entry.key]["calls"] == entry.count, entry.key
        assert ours[entry.key]["self_ms"] == pytest.approx(
            entry.self_cpu_time_total / 1000, rel=1e-3, abs=1e-5
        )


def test_a_window_across_epochs_and_validation():
    reports = fit(train=loader(4), val=loader(2), options={"ops": tp.Ops(3, 6)}, max_epochs=2)
    assert [rows(report, tree="ops")[""]["steps"] for report in reports] == [1, 2]
    assert rows(reports[0], "val", "ops")["validation_step/head/aten::linear"]["calls"] == 2


def test_ops_for_a_whole_block_with_steps():
    model = Net()
    with tp.profile(model, ops=True) as prof:
        for _ in range(3):
            with tp.region("extra"):
                torch.ones(3).cos()
            prof.step()
        torch.ones(3).sin()
    found = rows(prof.report, tree="ops")
    assert (found["extra/aten::cos"]["calls"], "aten::sin" in found) == (3, False)


def test_shapes_and_flops():
    report = profiled(shapes=True, flops=True)
    ops = rows(report, tree="ops")
    assert ops["Net/stem/aten::linear"]["shapes"] == "[[2, 8], [8, 8], [8]]"
    stem = ops["Net/stem"]
    assert (stem["flops"], stem["self_flops"]) == (2 * 2 * WIDTH * WIDTH, 0)
    assert stem["flops_per_s"] == pytest.approx(stem["flops"] / stem["cpu_ms"] * 1000)
    by_shape = {e["shapes"]: e["calls"] for e in report.flat(group_by="shape") if e["name"] == "aten::linear"}
    assert by_shape == {"[[2, 8], [8, 8], [8]]": 3, "[[2, 8], [1, 8], [1]]": 1}


def test_memory():
    with tp.profile(ops=tp.Ops(0, 1, memory=True)) as prof:
        with tp.region("make"):
            kept = torch.ones(1000)
        with tp.region("drop"):
            del kept
    ops = rows(prof.report, tree="ops")
    assert (ops["make"]["cpu_alloc_bytes"], ops["make"]["self_cpu_alloc_bytes"]) == (4000, 0)
    assert ops["make/aten::ones/aten::empty"]["self_cpu_alloc_bytes"] == 4000
    assert (ops["drop"]["self_cpu_free_bytes"], ops[""]["cuda_alloc_bytes"]) == (4000, None)


def test_a_backward_operator_shows_its_forwards_stack():
    ops = rows(profiled(stacks=True), tree="ops")
    forward = ops["Net/blocks/0/act/aten::relu_"]["stack"]
    assert "functional.py" in forward[0]
    assert any("jobs.py" in frame for frame in forward)
    assert not any("treeprof" in frame for frame in forward)
    (backward,) = [
        r for p, r in ops.items() if p.startswith("backward/Net/blocks/0/act") and "threshold" in p
    ]
    assert backward["stack"] == forward


def test_another_torch_profiler_keeps_the_device():
    with torch.profiler.profile() as theirs, pytest.warns(tp.TreeProfWarning, match="another torch profiler"):
        report = profiled()
    assert not rows(report, tree="ops")
    assert rows(report, tree="sampled")["Net"]["calls"] == 1
    assert any(entry.key == "aten::addmm" for entry in theirs.key_averages())


def test_an_error_inside_the_window_stops_torchs_profiler():
    with pytest.raises(KeyError), tp.profile(ops=True) as prof:
        torch.ones(2)
        raise KeyError
    assert "aten::ones" in rows(prof.report, tree="ops")


@pytest.fixture
def planted(clock):
    model = Net(blocks=3, forward={0: 1, 1: 4}, backward={0: 2})
    with tp.profile(model, every_n_steps=1, warmup_steps=0) as prof:
        for _ in range(2):
            with tp.region("=cmd;1\n"):
                jobs.delay(3)
            train_step(model)
            prof.step()
    return prof.report


def test_the_flat_view(planted):
    entries = planted.flat(sort_by="self", limit=2, total=True)
    assert [(e["name"], e["calls"], e["self_ms"], e["share"]) for e in entries] == [
        ("blocks.1", 4, 8, 0.4),
        ("=cmd;1\n", 2, 6, 0.3),
        ("[total]", 2, 20, 1),
    ]
    (block,) = [e for e in planted.flat(group_by="class") if e["name"] == "Block"]
    assert [block[key] for key in ("calls", "total_ms", "min_ms", "max_ms")] == [12, 14, 0, 4]
    assert block["mean_ms"] == pytest.approx(14 / 12)
    assert [e["name"] for e in planted.flat(top_level=True, sort_by="first")] == [
        "=cmd;1\n",
        "Net",
        "backward",
    ]
    assert planted.flat(sort_by="calls")[0]["calls"] == 4
    with pytest.raises(ValueError, match=r"group_by must be .* got 'size'"):
        planted.flat(group_by="size")


def test_top_level_operators_and_threads():
    report = profiled()
    names = {entry["name"] for entry in report.flat(top_level=True)}
    assert "aten::linear" in names
    assert not names & {"aten::addmm", "stem"}
    assert {entry["thread"] for entry in report.flat(group_by="thread")} == {"main"}


def test_folded_stacks(planted, tmp_path):
    planted.export("stacks.folded")
    assert (tmp_path / "stacks.folded").read_text().splitlines() == [
        "step;=cmd,1\\n 6000",
        "step;Net;blocks;0 2000",
        "step;Net;blocks;1 8000",
        "step;backward;Net;blocks;0 4000",
    ]
    with pytest.raises(ValueError, match="no GPU time"):
        planted.export("stacks.folded", clock="cuda")


def test_csv_keeps_a_formula_as_text_and_absent_values_empty(planted):
    planted.export("rows.out", "csv")
    with open("rows.out", newline="") as file:
        table = list(csv.DictReader(file))
    assert len(table) == len(planted.rows())
    assert not any(cell.startswith(("=", "+", "@")) for row in table for cell in row.values())
    assert {row["cuda_ms"] for row in table} == {""}
    assert any(row["path"] == "step / =cmd;1\n" and row["cpu_ms"] == "3.0" for row in table)


def test_export_errors(planted, tmp_path):
    for arguments, message in (
        (["a.xls"], "'a.xls'"),
        (["a", "pdf"], "'pdf'"),
        (["a", "chrome"], "operator window"),
    ):
        with pytest.raises(ValueError, match=message):
            planted.export(*arguments)
    assert not list(tmp_path.iterdir())


def test_the_chrome_trace_of_a_stored_report_is_well_nested(tmp_path):
    fit(options={"ops": tp.Ops(2, 4)})[0].export("window.trace.json")
    events = json.loads((tmp_path / "window.trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    names = Counter(span["name"] for span in spans)
    assert [names[n] for n in ("step 2", "step 3", "step 4", "blocks.1", "blocks.1 backward")] == [
        1,
        1,
        0,
        2,
        2,
    ]
    ends = {}
    for span in spans:
        stack = ends.setdefault(span["tid"], [])
        while stack and stack[-1] <= span["ts"] + 1e-4:
            stack.pop()
        assert not stack or span["ts"] + span["dur"] <= stack[-1] + 1e-4
        stack.append(span["ts"] + span["dur"])
