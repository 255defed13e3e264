"""Max and average pooling over the last two or three dims, and their gradients."""

from __future__ import annotations

import math
from typing import Any

from crossfuse._native import Divisor, Expr, Reduction, Sliding, Value
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.operators import overloads
from crossfuse.pytorch.tensors import FLOATS
from crossfuse.pytorch.translate.context import Context, translates
from crossfuse.pytorch.translate.ops.convolution import Setting, per_dim, sliding
from crossfuse.pytorch.translate.values import Tensor

_3D = overloads(
    "avg_pool3d avg_pool3d_backward max_pool3d_with_indices max_pool3d_with_indices_backward"
)


def _geometry(
    cx: Context, size: Setting, step: Setting, padding: Setting, dilation: Setting = 1
) -> tuple[list[int], Sliding]:
    """The window, and how it moves."""
    rank = 3 if cx.node.target in _3D else 2
    return per_dim(cx, size, rank), sliding(cx, step or size, padding, dilation, cx.shape[-rank:])


def _floats(x: Tensor) -> Value:
    if x.dtype not in FLOATS:
        raise Untranslatable("it pools integers")
    return x.value


@translates("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(
    cx: Context,
    x: Tensor,
    size: Setting,
    step: Setting = (),
    padding: Setting = 0,
    dilation: Setting = 1,
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    maxima = cx.g.max_pool(_floats(x), *_geometry(cx, size, step, padding, dilation))
    return maxima.values, maxima.positions


@translates("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def max_pool_backward(cx: Context, grad: Tensor, x: Tensor, *settings: Any) -> Value:
    g, first = cx.g, x.rank - (3 if cx.node.target in _3D else 2)
    planes = math.prod(cx.shape[:first], start=Expr(1))
    rows = [planes, math.prod(g.shape(grad.value)[first:], start=Expr(1))]
    updates = g.reshape(g.widen(grad.value), rows)
    zeros = g.full([planes, math.prod(cx.shape[first:], start=Expr(1))], 0, g.dtype(updates))
    positions = [g.iota(rows, 0), g.reshape(settings[-1].value, rows)]
    return g.scatter(zeros, updates, positions, [0, 1], Reduction.sum)


@translates("avg_pool2d avg_pool3d")
def average_pool(
    cx: Context,
    x: Tensor,
    size: Setting,
    step: Setting = (),
    padding: Setting = 0,
    ceil_mode: bool = False,
    with_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    geometry = _geometry(cx, size, step, padding)
    return cx.g.average_pool(_floats(x), *geometry, Divisor(with_padding, divisor))


@translates("avg_pool2d_backward avg_pool3d_backward")
def average_pool_backward(
    cx: Context,
    grad: Tensor,
    x: Tensor,
    size: Setting,
    step: Setting,
    padding: Setting,
    ceil_mode: bool,
    with_padding: bool,
    divisor: int | None,
) -> Value:
    geometry = _geometry(cx, size, step, padding)
    return cx.g.average_pool_gradient(_floats(grad), *geometry, Divisor(with_padding, divisor))
