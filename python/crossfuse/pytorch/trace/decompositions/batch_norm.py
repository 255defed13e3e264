"""The roundings of eager's batch norm on the CPU, which PyTorch's decomposition leaves out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from crossfuse.pytorch.torch_internals import is_contiguous_or_false


def with_cpu_statistics(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """Eager keeps a batch's statistics in the type of the parameters, and normalizes by those."""

    def batch_norm(x: torch.Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
        evaluates = len(rest) == 5 and not rest[2]  # Mean, variance, training, momentum, epsilon.
        if x.is_cpu and evaluates and _is_dense(x):
            _, *others = decompose(x, weight, bias, *rest)
            return _scale_and_shift(x, weight, bias, rest[0], rest[1], rest[-1]), *others
        if not x.is_cpu or x.element_size() != 2:
            return decompose(x, weight, bias, *rest)
        wide = x.float()
        y, mean, scale, *more = decompose(wide, weight, bias, *rest)
        if any(t.dtype != x.dtype for t in (weight, bias, *rest) if isinstance(t, torch.Tensor)):
            return y.to(x.dtype), mean, scale, *more
        mean, scale = mean.to(x.dtype), scale.to(x.dtype)
        if not statically_known_true(mean.numel() == 0):  # Outside training there are none.
            # In float16 eager's sum of squares overflows, which is not worth following.
            if x.dtype == torch.bfloat16 and _is_dense(x):
                scale = _scale_from_rounded_sum(wide, epsilon=rest[-1])
            channels = -1, *[1] * (x.dim() - 2)
            y = (wide - mean.view(channels)) * scale.view(channels)
            y = y if weight is None else y * weight.reshape(channels)
            y = y if bias is None else y + bias.reshape(channels)
        return y.to(x.dtype), mean, scale, *more

    return batch_norm


def _scale_and_shift(
    x: torch.Tensor, weight: Any, bias: Any, mean: torch.Tensor, var: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """In evaluation, eager first folds each channel's four numbers into two."""
    wide = torch.promote_types(x.dtype, torch.float32)
    scale = 1 / (var.to(wide) + epsilon).sqrt()
    scale = scale if weight is None else scale * weight.to(wide)
    shift = -mean.to(wide) * scale if bias is None else bias.to(wide) - mean.to(wide) * scale
    channels = -1, *[1] * (x.dim() - 2)
    return (x.to(wide) * scale.view(channels) + shift.view(channels)).to(x.dtype)


def _is_dense(x: torch.Tensor) -> bool:
    channels_last = x.dim() in (4, 5) and is_contiguous_or_false(x.movedim(1, -1))
    return bool(channels_last or is_contiguous_or_false(x))


def _scale_from_rounded_sum(wide: torch.Tensor, epsilon: float) -> torch.Tensor:
    dims, count = [0, *range(2, wide.dim())], wide.numel() // wide.shape[1]
    variance = torch.var_mean(wide, dims, correction=0, keepdim=True)[0].flatten()
    variance = (variance * count).bfloat16() / torch.full_like(variance, count).bfloat16()
    return (variance.float() + epsilon).rsqrt().bfloat16()
