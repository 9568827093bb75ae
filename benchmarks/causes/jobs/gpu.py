"""Jobs that waste a GPU's time, and some that do not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from ...workloads import transformer
from ..case import Case, Fixes, Job

Batch = tuple[Tensor, Tensor]


@dataclass
class Model:
    net: nn.Module
    batch: Batch
    blocks: list[nn.Module] = field(default_factory=list)


def gpt(width: int, layers: int, size: int, length: int) -> Model:
    net = transformer(width, layers)
    tokens = torch.randint(256, (size, length))
    return Model(net, (tokens, tokens.roll(-1, 1)), list(net.children())[1:-1])


def mlp(width: int, layers: int, size: int) -> Model:
    blocks = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(layers)]
    batch = torch.randn(size, width), torch.randint(10, (size,))
    return Model(nn.Sequential(*blocks, nn.Linear(width, 10)), batch, list(blocks))


def _images(size: int, side: int) -> Batch:
    images = torch.randn(size, 3, side, side).to(memory_format=torch.channels_last)
    return images, torch.randint(1000, (size,))


def resnet(depth: int, size: int, side: int = 224) -> Model:
    import torchvision

    net = torchvision.models.get_model(f"resnet{depth}").to(memory_format=torch.channels_last)
    return Model(net, _images(size, side), [*net.layer1, *net.layer2, *net.layer3, *net.layer4])


def from_timm(name: str, size: int, side: int = 224, **options: Any) -> Model:
    import timm

    net = timm.create_model(name, **options).to(memory_format=torch.channels_last)
    return Model(net, _images(size, side), list(getattr(net, "blocks", ())))


class Classifier(L.LightningModule):
    def __init__(self, model: Model, optimizer: Callable[..., torch.optim.Optimizer]) -> None:
        super().__init__()
        self.net, self.make_optimizer = model.net, optimizer
        self.kept: list[Any] = []
        # Each is given the outputs and the loss, and returns something to keep or None.
        self.extras: list[Callable[[Tensor, Tensor], Any]] = []

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        outputs = self.net(batch[0])
        loss = F.cross_entropy(outputs.flatten(0, -2), batch[1].flatten())
        self.kept += [kept for extra in self.extras if (kept := extra(outputs, loss)) is not None]
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(self.parameters(), lr=1e-5)


class Repeated(Dataset[Batch]):
    def __init__(self, batch: Batch, steps: int) -> None:
        self.batch, self.steps = batch, steps

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> Batch:
        return self.batch


@dataclass
class Setup:
    """A healthy job, which each fault then changes, or changes as its twin does if `fixed`."""

    model: Model
    module: Classifier
    trainer: dict[str, Any]
    loader: dict[str, Any] | None = None  # Without one, the batch is on the device already.


Fault = Callable[[Setup, bool], None]


def checks_blocks(setup: Setup, fixed: bool) -> None:
    def check(block: nn.Module, inputs: Any, output: Tensor) -> None:
        is_finite = output.detach()[:1].isfinite().all()
        if not fixed and not is_finite:
            raise FloatingPointError

    for block in setup.model.blocks:
        block.register_forward_hook(check)


def reads_loss(setup: Setup, fixed: bool) -> None:
    class History(L.Callback):
        def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
            module.kept[:] = [outputs["loss"] if fixed else outputs["loss"].item()]

    setup.trainer["callbacks"].append(History())


def reads_gradient_norms(setup: Setup, fixed: bool) -> None:
    class Norms(L.Callback):
        def on_after_backward(self, trainer: Any, module: Any) -> None:
            norms = [parameter.grad.norm() for parameter in module.parameters()]
            module.kept[:] = norms if fixed else [norm.item() for norm in norms]

    setup.trainer["callbacks"].append(Norms())


def masks_outputs(setup: Setup, fixed: bool) -> None:
    def mean_of_positives(outputs: Tensor, loss: Tensor) -> None:
        scores = outputs.detach()[..., 0]
        mask = scores > 0
        setup.module.kept[:] = [(scores * mask).sum() / mask.sum() if fixed else scores[mask].mean()]

    setup.module.extras.append(mean_of_positives)


def pageable(setup: Setup, fixed: bool, workers: int = 2) -> None:
    setup.loader = {"pin_memory": fixed, "num_workers": workers, "persistent_workers": workers > 0}


def eager(setup: Setup, fixed: bool) -> None:
    if fixed:
        setup.module.net = torch.compile(setup.model.net, mode="reduce-overhead")


def unfused(setup: Setup, fixed: bool, kind: Any = torch.optim.AdamW, **options: Any) -> None:
    fused = {**options, "foreach": None, "fused": True}
    setup.module.make_optimizer = partial(kind, **(fused if fixed else options))


def float32(setup: Setup, fixed: bool) -> None:
    setup.trainer["precision"] = "32-true"
    torch.set_float32_matmul_precision("high" if fixed else "highest")


def checkpoints(setup: Setup, fixed: bool, every: int = 1, reentrant: bool = False) -> None:
    def wrap(block: nn.Module) -> None:
        forward = block.forward
        block.forward = lambda x: checkpoint(forward, x, use_reentrant=reentrant)

    for block in () if fixed else setup.model.blocks[every - 1 :: every]:
        wrap(block)


def keeps_outputs(setup: Setup, fixed: bool) -> None:
    setup.module.extras.append(lambda outputs, loss: loss.detach() if fixed else outputs)


def keeps_graph(setup: Setup, fixed: bool) -> None:
    """Backward never runs through this metric, so it never frees what the metric saved."""

    def entropy(outputs: Tensor, loss: Tensor) -> Tensor:
        outputs = outputs.detach() if fixed else outputs
        return -(outputs.softmax(-1) * outputs.log_softmax(-1)).mean()

    setup.module.extras.append(entropy)


def _make(
    build: Callable[[], Model], steps: int, faults: dict[str, Fault], on_gpu: bool, fixes: Fixes
) -> Job:
    with torch.device("cuda" if on_gpu else "cpu"):
        model = build()
    module = Classifier(model, partial(torch.optim.AdamW, fused=True))
    setup = Setup(model, module, {"precision": "bf16-mixed" if on_gpu else "32-true", "callbacks": []})
    for cause, fault in faults.items():
        fault(setup, cause in fixes)
    device = "cuda" if on_gpu and setup.loader is None else "cpu"
    batch = model.batch[0].to(device), model.batch[1].to(device)
    if setup.loader and setup.loader["num_workers"]:
        batch = batch[0].share_memory_(), batch[1].share_memory_()
    loader = DataLoader(Repeated(batch, steps), batch_size=None, **(setup.loader or {}))
    return Job(module, loader, trainer={"logger": False, **setup.trainer})


def case(name: str, build: Callable[[], Model], steps: int, *, on_gpu: bool = True, **faults: Fault) -> Case:
    return Case(name, tuple(faults), partial(_make, build, steps, faults, on_gpu), on_gpu)


def _cases() -> Iterator[Case]:
    loop, reentrant = partial(unfused, foreach=False), partial(checkpoints, reentrant=True)
    momentum = partial(unfused, kind=torch.optim.SGD, momentum=0.9)
    vit = partial(from_timm, "vit_base_patch16_224")
    yield case("sync-loss-resnet", partial(resnet, 34, 256), 30, gpu_sync=reads_loss)
    yield case("sync-norms-gpt", partial(gpt, 1536, 6, 24, 512), 30, gpu_sync=reads_gradient_norms)
    yield case("sync-norms-vit", partial(vit, 128), 20, gpu_sync=reads_gradient_norms)
    yield case("sync-blocks-resnet", partial(resnet, 50, 128), 30, gpu_sync=checks_blocks)
    yield case("sync-loss-mlp", partial(mlp, 4096, 4, 16384), 80, gpu_sync=reads_loss)
    yield case("pageable-vit", partial(vit, 160), 16, pageable_copy=pageable)
    yield case("pageable-mlp", partial(mlp, 4096, 16, 8192), 25, pageable_copy=partial(pageable, workers=0))
    yield case("launch-gpt", partial(gpt, 128, 4, 8, 64), 100, launch_bound=eager)
    yield case("launch-mlp", partial(mlp, 256, 12, 256), 100, launch_bound=eager)
    yield case("launch-resnet", partial(resnet, 18, 32, 112), 80, launch_bound=eager)
    yield case("unfused-mlp", partial(mlp, 8192, 6, 1024), 50, unfused_optimizer=unfused)
    yield case("unfused-loop-gpt", partial(gpt, 2560, 6, 6, 512), 30, unfused_optimizer=loop)
    yield case("float32-gpt", partial(gpt, 1536, 3, 8, 512), 16, float32_matmul=float32)
    yield case("float32-mlp", partial(mlp, 4096, 4, 6144), 20, float32_matmul=float32)
    yield case("recompute-gpt", partial(gpt, 2048, 4, 24, 512), 25, recompute=checkpoints)
    yield case("recompute-resnet", partial(resnet, 50, 192), 16, recompute=reentrant)
    yield case("growth-outputs-gpt", partial(gpt, 2048, 3, 24, 512), 30, memory_growth=keeps_outputs)
    yield case("growth-graph-resnet", partial(resnet, 18, 384), 30, memory_growth=keeps_graph)
    yield case(
        "float32-recompute-gpt",
        partial(gpt, 1024, 4, 16, 512),
        12,
        float32_matmul=float32,
        recompute=checkpoints,
    )
    vit_small = partial(from_timm, "vit_small_patch16_224")
    yield case("sync-norms-resnet", partial(resnet, 50, 160), 20, gpu_sync=reads_gradient_norms)
    yield case("sync-mask-resnet", partial(resnet, 18, 320), 30, gpu_sync=masks_outputs)
    yield case("pageable-resnet", partial(resnet, 50, 256), 14, pageable_copy=pageable)
    yield case("launch-vit", partial(vit_small, 8, depth=4), 80, launch_bound=eager)
    yield case("unfused-sgd-mlp", partial(mlp, 8192, 8, 512), 60, unfused_optimizer=momentum)
    yield case("float32-vit", partial(vit, 48), 10, float32_matmul=float32)
    yield case("recompute-vit", partial(vit, 160), 12, recompute=checkpoints)
    yield case("healthy-gpu-gpt", partial(gpt, 2048, 4, 24, 512), 25)
    yield case("healthy-gpu-resnet", partial(resnet, 50, 160), 25)
    yield case("healthy-gpu-vit", partial(vit, 128), 20)

    on_cpu = partial(case, on_gpu=False)
    yield on_cpu("recompute-cpu-gpt", partial(gpt, 128, 4, 8, 64), 30, recompute=checkpoints)
    yield on_cpu("recompute-cpu-mlp", partial(mlp, 384, 8, 512), 30, recompute=partial(reentrant, every=2))
    yield on_cpu("recompute-cpu-resnet", partial(resnet, 18, 8, 48), 12, recompute=checkpoints)
    yield on_cpu("growth-cpu-mlp", partial(mlp, 16, 2, 32768), 60, memory_growth=keeps_outputs)
    yield on_cpu("growth-cpu-gpt", partial(gpt, 32, 1, 32, 64), 60, memory_growth=keeps_graph)


CASES = list(_cases())
