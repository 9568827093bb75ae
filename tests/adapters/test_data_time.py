"""Only what feeds a step is data time."""

import pytest
from jobs import Job, delay, events, fit, loader
from lightning.pytorch.loggers import TensorBoardLogger

import lightning_treeprof as tp


def data_ms(folder="out"):
    found, tag = events(folder), "treeprof/train/data_ms"
    return found.Scalars(tag)[-1].value if tag in found.Tags()["scalars"] else 0


def slowly(count, ms):
    for item in range(count):
        delay(ms)
        yield item


@pytest.mark.parametrize("with_layers", [False, True])
@pytest.mark.parametrize("batches_a_step", [1, 3])
@pytest.mark.parametrize("source", [loader, slowly])
def test_the_loader_is_data_and_layers_are_not(clock, source, batches_a_step, with_layers):
    with tp.profile(dirpath="out") as prof:
        for index, _ in enumerate(tp.iter(source(18, 4), "batches"), 1):
            for _ in tp.iter(slowly(3, 1), "layers") if with_layers else ():
                delay(1)
            if index % batches_a_step == 0:
                prof.step()
    assert data_ms() == pytest.approx(4 * batches_a_step)


def test_layers_are_not_data_when_no_loader_is_annotated(clock):
    with tp.profile(dirpath="out") as prof:
        for _ in range(8):
            for _ in tp.iter(slowly(3, 1), "layers"):
                delay(1)
            prof.step()
    assert data_ms() == 0


def test_layers_in_a_training_step_are_not_data(clock):
    class Layered(Job):
        def forward(self, x):
            list(tp.iter(slowly(3, 1), "layers"))
            return super().forward(x)

    fit(Layered(), loader(ms=4), logger=TensorBoardLogger("."))
    assert data_ms("lightning_logs/version_0") == pytest.approx(4)
