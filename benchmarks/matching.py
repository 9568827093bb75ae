"""How often a compiled kernel's row is the module that Inductor's own origins give it.

Run it as `python -m benchmarks.matching`. Each model is compiled once without the profiler, and is then
profiled on the warm cache. Generated kernels are never built or run, so it takes seconds a model.
"""

import argparse
import contextlib
import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.output_code import CompiledFxGraph

import lightning_treeprof as tp
from lightning_treeprof._events.active import active

from . import origins

_Job = tuple[nn.Module, Callable[[nn.Module, Tensor], Tensor], Tensor]


def _squared(net: nn.Module, batch: Tensor) -> Tensor:
    return net(batch).square().mean()


def _text(model: str, settings: str, *, checkpoints: bool = False, **sizes: Any) -> _Job:
    import transformers

    net = getattr(transformers, model)(
        getattr(transformers, settings)(vocab_size=1001, use_cache=False, **sizes)
    )
    if checkpoints:
        net.gradient_checkpointing_enable({"use_reentrant": False})
    return net, lambda net, tokens: net(input_ids=tokens, labels=tokens).loss, torch.randint(500, (4, 64))


def _timm(name: str, size: int = 64, **options: Any) -> _Job:
    import timm

    return timm.create_model(name, **options), _squared, torch.randn(4, 3, size, size)


def _encoder() -> _Job:
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    return nn.TransformerEncoder(layer, 3), _squared, torch.randn(8, 48, 64)


_GPT2 = partial(_text, "GPT2LMHeadModel", "GPT2Config", n_embd=128, n_layer=3, n_head=4)
_SIZES = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 3, "num_attention_heads": 4}
_GROUPED = {**_SIZES, "num_key_value_heads": 2, "head_dim": 32}
MODELS: dict[str, Callable[[], _Job]] = {
    "gpt2": _GPT2,
    "gpt2-checkpointed": partial(_GPT2, checkpoints=True),
    "llama": partial(_text, "LlamaForCausalLM", "LlamaConfig", **_GROUPED),
    "encoder": _encoder,
    "resnet": partial(_timm, "resnet14t"),
    "efficientnet": partial(_timm, "test_efficientnet"),
    "bert": partial(_text, "BertForMaskedLM", "BertConfig", **_SIZES),
    "qwen3": partial(_text, "Qwen3ForCausalLM", "Qwen3Config", **_GROUPED),
    "gemma2": partial(_text, "Gemma2ForCausalLM", "Gemma2Config", **_GROUPED),
    "t5": partial(
        _text, "T5ForConditionalGeneration", "T5Config",
        d_model=128, d_ff=256, num_layers=2, num_heads=4, decoder_start_token_id=0,
    ),
    "vit": partial(_timm, "test_vit", img_size=64, depth=3),
    "convnext": partial(_timm, "test_convnext"),
    "swin": partial(_timm, "swin_tiny_patch4_window7_224", 56, img_size=56, depths=(2, 2), num_heads=(3, 6)),
    "densenet": partial(_timm, "densenet121", block_config=(3, 3)),
}  # fmt: skip


def _stand_in(*args: Any, **_: Any) -> None:
    """Left as they are, integers could be indices out of range."""
    for tensor in args:
        if isinstance(tensor, Tensor) and not tensor.is_floating_point():
            tensor.untyped_storage().fill_(0)


@contextlib.contextmanager
def _unbuilt_kernels() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache, TREEPROF_STRICT="1"),
        config.patch(compile_threads=1),
        mock.patch.object(AsyncCompile, "triton", lambda *_, **__: SimpleNamespace(run=_stand_in)),
        mock.patch.object(AsyncCompile, "cpp_pybinding", lambda *_: _stand_in),
    ):
        yield


def _module_now() -> str:
    scope = active.here().top.node.scope
    return scope.module if scope else ""


def measure(name: str, device: str, *, dynamic: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    net, loss, batch = MODELS[name]()
    net, batch = net.to(device).train(), batch.to(device)
    sums: Counter[str] = Counter()
    call, homes = CompiledFxGraph.__call__, []

    def step() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            result = loss(torch.compile(net, dynamic=dynamic), batch)
        result.backward()

    def note_home(graph: CompiledFxGraph, inputs: Any) -> Any:
        homes.append(_module_now())
        return call(graph, inputs)

    @contextlib.contextmanager
    def compare(origin: origins.Origin) -> Iterator[None]:
        yield
        ours = _module_now()
        owner, *others = (
            homes[-1] if module is None else module for module in (origin.owner, *origin.modules)
        )
        sums.update(
            kernels=1, bytes=origin.nbytes, same=ours == owner, same_bytes=origin.nbytes * (ours == owner)
        )
        sums["among_bytes"] += origin.nbytes * (ours in (owner, *others))

    torch.compiler.reset()
    with origins.noting(net):
        step()
    torch.compiler.reset()
    counters.clear()
    with (
        mock.patch.object(CompiledFxGraph, "__call__", note_home),
        origins.around_launches(compare),
        tp.profile(net, every_n_steps=1, warmup_steps=0),
    ):
        step()
    return {
        "kernels": sums["kernels"],
        "same_module_pct": round(100 * sums["same"] / sums["kernels"], 1),
        "same_module_by_bytes_pct": round(100 * sums["same_bytes"] / sums["bytes"], 1),
        "one_of_its_modules_by_bytes_pct": round(100 * sums["among_bytes"] / sums["bytes"], 1),
        "cache_misses": counters["inductor"]["fxgraph_cache_miss"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matching", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dynamic", action="store_true", help="compile for any shape")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    with _unbuilt_kernels():
        for name in options.models:
            print(name, json.dumps(measure(name, device, dynamic=options.dynamic)), flush=True)


if __name__ == "__main__":
    main()
