"""Matrix products. Eager sums f16 and bf16 in f32, scales and adds the bias there, and rounds once.

`linear`, `matmul`, `einsum` and `tensordot` reach a backend as these ops and views.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from crossfuse._native import DType, Expr, Value
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.tensors import FLOATS, widened
from crossfuse.pytorch.torch_internals import out_dtype
from crossfuse.pytorch.translate.context import TRANSLATIONS, Context, Translation, translates
from crossfuse.pytorch.translate.values import Tensor


@translates("mm mm.dtype bmm bmm.dtype mv dot vdot _int_mm")
def product(cx: Context, a: Tensor, b: Tensor, *_: Any, **__: Any) -> Value:
    """Not yet rounded. Either operand may be a vector."""
    batch = [0] if a.rank == 3 else []
    summed = [a.rank - 1], [len(batch)]
    return cx.g.contract(a.value, b.value, widened(cx.dtype), summed, (batch, batch))


def _sum_of_batches(cx: Context, a: Tensor, b: Tensor) -> Value:
    return cx.g.contract(a.value, b.value, widened(cx.dtype), ([0, 2], [0, 1]))


def _as_kernel_sees(number: float, dtype: DType) -> float:
    if dtype not in FLOATS:
        return int(number)
    return ctypes.c_float(number).value if dtype == DType.f32 else number


def _adding(multiply: Callable[[Context, Tensor, Tensor], Value]) -> Callable[..., Value]:
    """beta * bias + alpha * (a @ b). If beta is 0, a NaN in the bias is not read."""

    def translate(cx: Context, bias: Tensor, a: Tensor, b: Tensor, *_: Any, **named: Any) -> Value:
        g, wide = cx.g, widened(cx.dtype)
        alpha, beta = (_as_kernel_sees(named.get(name, 1), wide) for name in ("alpha", "beta"))

        def scaled(x: Value, factor: float) -> Value:
            return x if factor == 1 else g.apply("mul", x, cx.cast(factor, wide))

        if beta == 0:
            return scaled(multiply(cx, a, b), alpha)
        start = scaled(cx.operand(bias, wide), beta)
        if Expr(0) in g.shape(a.value):  # Adding a zero would lose the sign of another.
            return start
        return g.apply("add", scaled(multiply(cx, a, b), alpha), start)

    return translate


translates("addmm addmm.dtype baddbmm baddbmm.dtype addmv")(_adding(product))
translates("addbmm")(_adding(_sum_of_batches))


def _with_out_dtype(cx: Context, op: Any, _: Any, *operands: Any) -> Value:
    """It converts the operands to the result's type first, which a contraction does itself."""
    if op is not torch.ops.aten.mm.default:
        raise Untranslatable("it has no translation")
    return product(cx, *operands)


TRANSLATIONS[out_dtype] = Translation(_with_out_dtype, view=False)
