"""Keeps a forked process from freeing the garbage that it inherits.

Freeing a CUDA event there aborts it, and a finished run's events wait for the garbage collector.
"""

import gc
import os

import torch

_has_cuda = False


def _note_cuda() -> None:
    global _has_cuda
    _has_cuda = torch.cuda.is_initialized()


def _spare_garbage() -> None:
    if _has_cuda:
        gc.freeze()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_cuda, after_in_child=_spare_garbage)
