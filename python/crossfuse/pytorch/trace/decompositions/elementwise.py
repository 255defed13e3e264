"""Elementwise ops whose usual pieces round, or take their scalars, otherwise than eager does."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from crossfuse.pytorch.torch_internals import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes


def _promoted(*operands: Tensor) -> tuple[list[Tensor], torch.dtype]:
    """In the type that eager computes in, and the type of its result."""
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    wide, dtype = elementwise_dtypes(*operands, type_promotion_kind=kind)
    return [x.to(dtype).to(wide) for x in operands], dtype


def _number(value: Any, dtype: torch.dtype) -> Any:
    return value if dtype.is_floating_point else torch.sym_int(value)


def addcmul(x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1) -> Tensor:
    (x, a, b), dtype = _promoted(x, a, b)
    value = _number(value, dtype)
    if not dtype.is_floating_point:
        return (x + a * value * b).to(dtype)
    if isinstance(value, int | float) and value == 1:
        return torch.ops.prims.fma(a, b, x).to(dtype)
    if x.is_cpu:
        return torch.ops.prims.fma(a * value, b, x).to(dtype)
    return (x + a * b * value).to(dtype)


def addcdiv(x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1) -> Any:
    (x, a, b), dtype = _promoted(x, a, b)
    if not dtype.is_floating_point:
        return NotImplemented
    return (x + (a * value / b if x.is_cpu else a / b * value)).to(dtype)


def _is_at_most(x: Tensor, bound: Any) -> Tensor:
    """The CPU compares 16-bit floats with the bound as it is given, and CUDA rounds it."""
    (wide,), dtype = _promoted(x)
    return (wide if x.is_cpu else x) <= _number(bound, dtype)


def threshold(x: Tensor, bound: Any, value: Any) -> Tensor:
    return torch.where(_is_at_most(x, bound), _number(value, x.dtype), x)


def threshold_backward(grad: Tensor, x: Tensor, bound: Any) -> Tensor:
    return torch.where(x <= 0 if bound == 0 else _is_at_most(x, bound), 0, grad)
