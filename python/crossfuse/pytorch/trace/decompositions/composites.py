"""Replacing the decompositions that PyTorch applies above autograd, which no table reaches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from crossfuse.pytorch.operators import CHECK, overloads
from crossfuse.pytorch.torch_internals import DispatchKey, python_kernels, set_python_kernels
from crossfuse.pytorch.trace.decompositions import grids, resampling

_KEYS = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd
# These are to reach the table whole, with eager's own derivatives.
_WHOLE = """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bilinear2d upsample_bicubic2d
    hardshrink multi_margin_loss multilabel_margin_loss_forward"""


def _one_hot(theirs: Callable[..., Any], labels: torch.Tensor, num_classes: int = -1) -> Any:
    if num_classes == -1 or labels.dtype != torch.int64:
        return theirs(labels, num_classes)
    CHECK((labels >= 0) & (labels < num_classes), "a class is negative, or not below num_classes")
    return (labels.unsqueeze(-1) == torch.arange(num_classes, device=labels.device)).long()


def _step_by_step(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """On the CPU PyTorch would trace one op of oneDNN's, whose backward cannot be traced."""
    was_enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False
    try:
        return theirs(*args, **kwargs)
    finally:
        torch.backends.mkldnn.enabled = was_enabled


@functools.cache
def _overrides() -> dict[Any, Callable[..., Any] | None]:
    ours: dict[Any, Callable[..., Any] | None] = dict.fromkeys(overloads(_WHOLE))
    one_hot = torch.ops.aten.one_hot.default
    if theirs := python_kernels(one_hot).get(DispatchKey.CompositeImplicitAutograd):
        ours[one_hot] = functools.partial(_one_hot, theirs)
    lstm = torch.ops.aten.lstm.input
    if theirs := python_kernels(lstm).get(DispatchKey.CompositeImplicitAutograd):
        ours[lstm] = functools.partial(_step_by_step, theirs)
    ours[torch.ops.aten.grid_sampler.default] = grids.grid_sampler
    return ours | resampling.COMPOSITES


@contextlib.contextmanager
def overriding_composites() -> Iterator[None]:
    """They are in force only under PyTorch's tracing, and Dynamo traces one graph at a time."""
    before = {op: dict(python_kernels(op)) for op in _overrides()}
    try:
        for op, ours in _overrides().items():
            kernels = {key: ours if key in _KEYS else theirs for key, theirs in before[op].items()}
            kernels[DispatchKey.CompositeImplicitAutograd] = ours
            set_python_kernels(op, {key: kernel for key, kernel in kernels.items() if kernel})
        yield
    finally:
        for op, kernels in before.items():
            set_python_kernels(op, kernels)
