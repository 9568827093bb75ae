"""Files, TensorBoard and other loggers."""

import csv
import re

import jobs
from jobs import Job, Net, delay, events, fit, load, loader, train_step
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard import plugin_util

import lightning_treeprof as tp


def texts(accumulator, stage):
    return [
        e.tensor_proto.string_val[0].decode() for e in accumulator.Tensors(f"treeprof/{stage}/text_summary")
    ]


class Logging(Job):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss


def test_tensorboard_gets_text_and_scalars_on_the_step_axis_of_self_log(clock, tmp_path):
    reports = fit(
        Logging(forward={1: 8}, backward={2: 6}),
        loader(ms=10),
        loader(2, ms=1),
        logger=[TensorBoardLogger("tb"), CSVLogger("csv")],
        callbacks=[jobs.Uploader(4)],
        max_epochs=2,
        accumulate_grad_batches=2,
    )
    found = events("tb/lightning_logs/version_0")
    axis = [event.step for event in found.Scalars("loss")]
    expected = {
        "step": 28,
        "step_p95": 28,
        "data": 10,
        "forward": 8,
        "backward": 6,
        "optimizer": 0,
        "callbacks": 4,
    }
    for name, ms in expected.items():
        assert [(e.step, e.value) for e in found.Scalars(f"treeprof/train/{name}_ms")] == [
            (s, ms) for s in axis
        ]
    tags = found.Tags()["scalars"]
    assert found.Scalars("treeprof_modules/blocks.1_forward_ms")[0].value == 8
    assert {"treeprof/overhead_pct", "treeprof/val/forward_ms"} <= set(tags)
    assert not {"treeprof/val/backward_ms", "treeprof/gpu_busy_pct"} & set(tags), "absent, not zero"
    assert texts(found, "fit") == [f"```\n{report}\n```" for report in reports]
    log = (tmp_path / "tb/lightning_logs/version_0/treeprof/fit-rank0.txt").read_text("utf-8")
    assert log == "".join(f"{report}\n\n\n" for report in reports)
    with open("csv/lightning_logs/version_0/metrics.csv") as file:
        assert [int(row["step"]) for row in csv.DictReader(file) if row["treeprof/train/step_ms"]] == axis


def test_a_loggers_prefix_and_its_own_log_metrics_are_respected():
    class Renaming(TensorBoardLogger):
        def log_metrics(self, metrics, step=None):
            super().log_metrics({f"mine/{tag}": value for tag, value in metrics.items()}, step)

    fit(logger=[TensorBoardLogger("a", prefix="first"), Renaming("b")])
    assert "first-treeprof/train/step_ms" in events("a/lightning_logs/version_0").Tags()["scalars"]
    assert "mine/treeprof/train/step_ms" in events("b/lightning_logs/version_0").Tags()["scalars"]


def test_scalars_share_an_event_unless_a_tool_listens_to_add_scalar():
    plain, heard, tags = TensorBoardLogger("a"), TensorBoardLogger("b"), []
    heard.experiment.add_scalar = lambda tag, *_: tags.append(tag)
    fit(logger=[plain, heard])
    found = events("a/lightning_logs/version_0")
    ours = [tag for tag in found.Tags()["scalars"] if tag.startswith("treeprof")]
    assert len({found.Scalars(tag)[0].wall_time for tag in ours}) == 1
    assert len(ours) > 5
    assert set(ours) <= set(tags)


def test_two_optimizers_do_not_double_the_step_axis():
    from foreign_models import GAN

    fit(GAN(), logger=TensorBoardLogger("tb"), log_every_n_steps=8)
    found = events("tb/lightning_logs/version_0")
    assert found.Scalars("treeprof/train/step_ms")[0].step == found.Scalars("mean")[0].step == 7


def test_the_number_of_tags_is_bounded(clock):
    class Shifting(Job):
        def on_train_epoch_start(self):
            for index, block in enumerate(self.blocks):
                block.forward_ms = 1 + (index + 5 * self.current_epoch) % 60

    fit(Shifting(blocks=60), loader(3), loader(1), logger=TensorBoardLogger("tb"), max_epochs=12)
    assert 20 < len(events("tb/lightning_logs/version_0").Tags()["scalars"]) <= 50


NAMES = [
    "<script>alert(1)</script>",
    "a|b/c",
    "```",
    "größe 層",
    "\x1b[31mred\nline",
    "[bold]x[/bold]",
    "\ud800",
]


def test_names_stay_text_everywhere(clock, capsys):
    model = Net()
    model.blocks.add_module("<b>a/b c", jobs.Block(9))
    with tp.profile(model, dirpath="out") as prof:
        train_step(model)
        for name in NAMES:
            with tp.region(name):
                delay(5)
    (report,) = load("out")
    assert set(NAMES) <= {row["path"][-1] for row in report.rows()}
    found = events("out")
    assert all(re.fullmatch(r"\w+(/[\w.-]+)+", tag, re.ASCII) for tag in found.Tags()["scalars"])
    page = plugin_util.markdown_to_safe_html(texts(found, "loop")[0])
    assert page.count("<") == 4, "only <pre><code> and their ends"
    assert "&lt;script&gt;" in page
    prof.display(color=True)
    shown = capsys.readouterr().out
    assert "[bold]x[/bold]" in shown
    assert r"\x1b[31mred\nline" in shown
    for name in ("csv", "json", "html", "folded", "txt"):
        report.export(f"names.{name}")


def test_an_fsspec_folder(tmp_path):
    folder = f"memory://{tmp_path.name}/reports"
    jobs.trainer(tp.TreeProfiler(folder, "x"), max_epochs=2).fit(Job(), loader())
    reports = load(f"memory://{tmp_path.name}")
    assert [report.epoch for report in reports] == [0, 1]
    assert load(f"{folder}/fit-x-rank0.jsonl") == reports
    assert not list(tmp_path.iterdir())


def test_one_profiler_follows_each_trainers_folder():
    profiler = tp.TreeProfiler()
    for name in ("first", "second"):
        jobs.trainer(profiler, default_root_dir=name).fit(Job(), loader())
        assert profiler.summary().startswith(str(load(name)[0]))


def test_the_text_fits_a_screen(clock):
    model = Job(blocks=40, forward={index: 1 + index**2 / 50 for index in range(40)})
    (_, report) = fit(model, val=loader(2), max_epochs=2, enable_checkpointing=True)
    lines = str(report).splitlines()
    assert max(map(len, lines)) <= 100
    assert len(lines) <= 45
