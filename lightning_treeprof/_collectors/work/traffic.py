"""The bytes that an operator has to move: each input read once, and each output written once."""

import math
import re
from collections.abc import Iterator

import torch

from ..._torch_private import dispatch
from .operators import Call

# They overwrite their first argument without reading it.
_OVERWRITES = re.compile(r"::(_foreach_)?(copy|fill|zero|normal|uniform|bernoulli|random|exponential)_$")
# They touch only as much of their first argument as they select from it, or put into it.
_SELECTS = re.compile(r"::(embedding|_?(unsafe_)?index|index_select|gather|take|nll_loss(2d)?_forward)$")
_UPDATES = re.compile(r"::(_?index_(put|put_impl|add|copy|fill)|scatter(_add|_reduce)?|put)_$")
# Of these arguments they read only the shape.
_SHAPE_ONLY = {"aten::nll_loss_backward": "self", "aten::max_pool2d_with_indices_backward": "self"}


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, torch.Tensor):
            yield dispatch.local_part(item)
        elif isinstance(item, list | tuple):
            yield from tensors_in(item)


def bytes_in(value: object, device: str) -> int:
    """Of the dense tensors on this type of device. A broadcast dimension counts once."""
    total = 0
    for tensor in tensors_in(value):
        if tensor.layout is torch.strided and not tensor.is_nested and tensor.device.type == device:
            elements, strides = tensor.numel(), tensor.stride()
            if 0 in strides:
                elements = math.prod(size for size, step in zip(tensor.shape, strides, strict=True) if step)
            total += tensor.element_size() * elements
    return total


def moved_bytes(call: Call, device: str) -> int:
    name, arguments = call.operator.name, call.operator.arguments
    given = dict(zip((argument.name for argument in arguments), call.args, strict=False)) | call.kwargs
    given.pop(_SHAPE_ONLY.get(name, ""), None)
    sizes = [bytes_in(given.get(argument.name), device) for argument in arguments]
    # An operator that writes into its arguments returns those.
    made = 0 if any(argument.is_written for argument in arguments) else bytes_in(call.result, device)
    if _SELECTS.search(name):
        sizes[0] = min(sizes[0], made)
    elif _UPDATES.search(name):
        sizes[0] = min(sizes[0], max(sizes[1:]))
    moved = sum(size * (a.is_read + a.is_written) for a, size in zip(arguments, sizes, strict=True))
    return made + moved - (sizes[0] if _OVERWRITES.search(name) else 0)
