"""Noticing that a frozen tensor has changed, wherever PyTorch can tell."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from crossfuse.pytorch.torch_internals import version_of

Stamp = tuple[int, int]  # A tensor's address, and how often PyTorch has seen it written.
_watched = WeakIdKeyDictionary()


def are_counted(x: Tensor) -> bool:
    return not x.is_inference()


def stamp(x: Tensor) -> Stamp:
    return x.data_ptr(), version_of(x) if are_counted(x) else 0


def watch(tensors: Iterable[Tensor]) -> None:
    """Has their stamps change at the step of a fused optimizer too, whose kernels count nothing."""
    _watch_optimizers()
    _watched.update({x: None for x in tensors if x.requires_grad})


@functools.cache
def _watch_optimizers() -> None:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def count(optimizer: torch.optim.Optimizer) -> None:
        stepped = (x for group in optimizer.param_groups for x in group["params"])
        written = [x for x in stepped if x.grad is not None and x in _watched]
        torch.autograd.graph.increment_version(written)

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # A compiled step counts its own writes, and should not be cut in two for nothing.
        is_fused = any(group.get("fused") for group in optimizer.param_groups)
        if is_fused or not torch.compiler.is_compiling():
            count(optimizer)

    register_optimizer_step_post_hook(after_step)
