"""The FLOPs of one operator. As in torch's own counter, only products count, and a multiply-add is two."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import flop_counter

from ..._faults import is_from_signal
from ..._torch_private import dispatch
from .operators import Call

# Operators of torch's that do much arithmetic, whether or not they have a formula.
_ARITHMETIC = re.compile(
    r"mm(_|$)|matmul|conv(?!ert)|rnn|attention|linear(?!\dd)|linalg_(?!vector_norm|cross)|fft|[cp]dist"
    r"|euclidean|cholesky|solve|ctc_loss"
)


class Arithmetic(NamedTuple):
    flops: int
    type: str  # such as "bfloat16"
    # The share that no kernel can skip. Causal attention is counted whole, but needs only half.
    needed: float = 1.0


def _product(first: int) -> Callable[[Call], int]:
    def flops(call: Call) -> int:
        left, right = call.args[first : first + 2]
        return int(2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1))

    return flops


def _convolution(inputs: Any, weight: Any, outputs: Any, transposed: bool) -> int:
    return int(2 * (inputs if transposed else outputs).numel() * math.prod(weight.shape[1:]))


def _convolution_backward(call: Call) -> int:
    """torch's formula takes a grouped convolution's weight gradient for a dense one's."""
    outputs, inputs, weight = call.args[:3]
    return _convolution(inputs, weight, outputs, call.args[7]) * int(sum(call.args[10][:2]))


def _recurrent(inputs: Any, weights: Any) -> int:
    return int(2 * math.prod(inputs.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2))


def _like(name: str) -> Callable[[Call], int]:
    return lambda call: _by_torch(getattr(torch.ops.aten, name), call)


def _by_torch(packet: object, call: Call) -> int:
    return int(flop_counter.flop_registry[packet](*call.args, **call.kwargs, out_val=call.result))


_FORMULAS: dict[str, Callable[[Call], int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), _product(1)),
    "convolution_backward": _convolution_backward,
    "_scaled_dot_product_flash_attention_for_cpu": _like("_scaled_dot_product_flash_attention"),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _like(
        "_scaled_dot_product_flash_attention_backward"
    ),
    "_cudnn_rnn": lambda call: _recurrent(*call.args[:2]),
    "_cudnn_rnn_backward": lambda call: _recurrent(*call.args[:2]) * (1 + call.args[-1][3]),
    "mkldnn_rnn_layer": lambda call: _recurrent(call.args[0], call.args[1:3]),
    "mkldnn_rnn_layer_backward": lambda call: 2 * _recurrent(call.args[0], call.args[1:3]),
}


def should_have_formula(name: str) -> bool:
    """Nothing is known of a custom operator, so it may do any amount."""
    return not name.startswith("aten::") or _ARITHMETIC.search(name) is not None


def arithmetic_of(call: Call) -> Arithmetic | None:
    """None if there is no formula. Those given to torch's `register_flop_formula` are used too."""
    operator = call.operator
    formula = _FORMULAS.get(operator.name.removeprefix("aten::").rstrip("_"))
    if formula is None and operator.packet not in flop_counter.flop_registry:
        return None
    args = [dispatch.local_part(value) if isinstance(value, torch.Tensor) else value for value in call.args]
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    if not tensors or any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return None
    # A formula may read a tensor, which would spoil a capture.
    if formula is None and tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    call = call._replace(args=args)
    try:
        flops = formula(call) if formula else _by_torch(operator.packet, call)
    except Exception as error:  # torch's formulas refuse some shapes that its kernels take.
        if is_from_signal(error):
            raise
        return None
    named = dict(zip((argument.name for argument in operator.arguments), args, strict=False))
    return Arithmetic(flops, _type(operator.name, tensors[0]), 0.5 if named.get("is_causal") else 1.0)


def _type(name: str, tensor: torch.Tensor) -> str:
    if tensor.dtype is torch.float32 and tensor.is_cuda:
        cudnn: Any = torch.backends.cudnn
        settings = (
            cudnn.conv if "conv" in name else cudnn.rnn if "rnn" in name else torch.backends.cuda.matmul
        )
        if settings.fp32_precision == "tf32":
            return "tf32"
    return str(tensor.dtype).removeprefix("torch.").partition("_")[0]
