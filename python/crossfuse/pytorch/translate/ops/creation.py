"""Ops that make a tensor from numbers. Its shape, type and strides are the traced ones."""

from __future__ import annotations

from typing import Any

from crossfuse._native import DType, Value
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.tensors import FLOATS
from crossfuse.pytorch.translate.context import Context, Operand, Scalar, translates
from crossfuse.pytorch.translate.values import Number


def _filled(cx: Context, fill: Operand, placement: dict[str, Any]) -> Value:
    if placement.get("pin_memory"):
        raise Untranslatable("the result is pinned")
    return cx.fill(fill, cx.dtype) if isinstance(fill, Number) else cx.operand(fill, cx.dtype)


@translates(
    """zeros zeros_like new_zeros zero empty.memory_format empty_like empty_strided empty_permuted
    new_empty new_empty_strided"""
)
def zeros(cx: Context, *_: Any, **placement: Any) -> Value:
    return _filled(cx, 0, placement)


@translates("ones ones_like new_ones")
def ones(cx: Context, *_: Any, **placement: Any) -> Value:
    return _filled(cx, 1, placement)


@translates("full full_like new_full scalar_tensor fill.Scalar fill.Tensor")
def full(cx: Context, *args: Any, **placement: Any) -> Value:
    return _filled(cx, args[-1], placement)


@translates("arange arange.start arange.start_step")
def arange(cx: Context, *bounds: Scalar, **placement: Any) -> Value:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    _filled(cx, 0, placement)
    kinds = {x.kind if isinstance(x, Number) else type(x) for x in (start, step)}
    if float not in kinds or cx.dtype not in FLOATS:
        dtype = DType.i64
    elif cx.dtype == DType.f64 or (cx.dtype == DType.f32 and cx.cpu_rounding):
        dtype = DType.f64
    else:
        dtype = DType.f32
    value = cx.g.cast(cx.g.iota(cx.shape, 0), dtype)
    if dtype in FLOATS and not cx.cpu_rounding:
        return cx.g.apply("fma", value, cx.cast(step, dtype), cx.cast(start, dtype))
    if step != 1:
        value = cx.g.apply("mul", value, cx.cast(step, dtype))
    return value if start == 0 else cx.g.apply("add", value, cx.cast(start, dtype))


@translates("prims.iota")
def iota(cx: Context, length: Scalar, *, start: Scalar, step: Scalar, **_: Any) -> Value:
    return arange(cx, start, length, step)
