"""Format 1 opens whole. Its fixtures are never to change."""

import gzip
import json

import jobs
import pytest
from jobs import load, rows, self_ms

from lightning_treeprof._record import codec

FIXTURES = jobs.HERE / "fixtures"


def outputs(report):
    found = {"rows": report.rows(), "findings": report.findings}
    for group in ("name", "class", "shape", "stack", "thread"):
        found[f"flat by {group}"] = report.flat(group_by=group, total=True)
    has_ops = any(row["tree"] == "ops" for row in found["rows"])
    for name in ("csv", "json", "folded", *["chrome"] * has_ops):
        report.export("exported", name)
        with open("exported", encoding="utf-8") as file:
            found[name] = file.read()
    return without_judgements(json.loads(json.dumps(found)))


def without_judgements(outputs):
    """Text and findings may improve. What was measured, and the keys of a finding, may not change."""
    (exported,) = json.loads(outputs["json"])
    assert exported.pop("findings") == outputs["findings"]
    exported.pop("diagnoses", None)
    keys = {tuple(finding) for finding in outputs["findings"]}
    return outputs | {"text": None, "json": exported, "findings": keys}


def test_the_planted_delays_are_there():
    first, second = load(FIXTURES / "format-1")
    assert (first.stage, first.epoch, second.epoch, first.rank, first.complete) == ("fit", 0, 1, 0, True)
    assert second.wall_s == pytest.approx(8 * 0.028 + 2 * 0.009)
    assert self_ms(second, tree="sampled") == {
        "data wait": 10,
        "training_step/blocks/1": 8,
        "backward/blocks/0": 6,
        "callbacks/Uploader.on_train_batch_end": 4,
    }
    assert rows(first, tree="ops")["training_step/stem"]["flops"] == 256
    assert [(f["name"], f["previous_ms"]) for f in second.findings][:2] == [
        ("data wait", 10),
        ("blocks.1 forward", 8),
    ]


@pytest.mark.parametrize("name", ["format-1", "format-1-gpu"])
def test_every_output_equals_that_of_the_release_that_wrote_it(name):
    released = json.loads(gzip.decompress((FIXTURES / f"outputs-0.1.0/{name}.json.gz").read_bytes()))
    assert [outputs(report) for report in load(FIXTURES / name)] == list(map(without_judgements, released))


def test_a_plain_loops_parts_and_earlier_rows_come_from_their_names():
    def tree(name, *more):
        table = [[-1, "step", "root", 1, 1], [0, "next(data)", "region", 1, 1], [0, "mine", "region", 1, 9]]
        return {"phase": "train", "tree": name, "steps": 1, "rows": [*table, *more]}

    model = [2, "Net", "module", 1, 1, None, None, None, None, "forward", ""]
    names = [
        "step",
        "step [self]",
        "mine [self]",
        "mine, on unsampled steps",
        "Net forward",
        "x in Net forward",
    ]
    head = {"stage": "loop", "run_id": "a", "epoch": 1, "rank": 0, "complete": True, "started": 1}
    stored = {
        "treeprof": 1,
        **head,
        "trees": [tree("steps"), tree("sampled", model, [3, "x", "region", 1, 1])],
        "earlier": [[name, "cpu", 0, 1, 1.0, None] for name in names],
    }
    record = codec.decode(json.dumps(stored).encode())
    assert record.model_has_row
    assert record.trees[0].parts == [None, "data", None]
    assert [entry.key for entry in record.earlier] == [
        (),
        ("step",),
        ("self", "mine"),
        ("unsampled", "mine"),
        ("forward", ""),
        ("forward", "", "x"),
    ]
