"""Convolutions in any number of dims, plain and transposed, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from crossfuse._native import Expr, Reduction, Sliding, Value
from crossfuse.pytorch.translate.context import Context, Size, translates
from crossfuse.pytorch.translate.values import Tensor

Setting = Sequence[Size] | Size


def per_dim(cx: Context, setting: Setting, rank: int) -> list[int]:
    """One number may stand for all of an image's dims."""
    listed = setting if isinstance(setting, Sequence) else [setting]
    return [cx.constant(n) for n in listed] * (rank // len(listed))


def sliding(
    cx: Context, stride: Setting, padding: Setting, dilation: Setting, result: list[Expr]
) -> Sliding:
    strides, paddings, dilations = (
        per_dim(cx, x, len(result)) for x in (stride, padding, dilation)
    )
    return Sliding(strides, paddings, dilations, result)


@translates("convolution _convolution")
def convolution(
    cx: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Setting,
    padding: Setting,
    dilation: Setting,
    transposed: bool,
    output_padding: Setting,
    groups: Size,
    *_: Any,
) -> Value:
    g, count = cx.g, cx.constant(groups)
    convolve = g.transposed_convolution if transposed else g.convolution
    moves = sliding(cx, stride, padding, dilation, cx.shape[2:])
    if bias is None or cx.cpu_rounding:
        return convolve(x.value, weight.value, bias.value if bias else None, moves, count)
    # On a GPU, eager adds the bias to the library's rounded result.
    result = convolve(x.value, weight.value, None, moves, count)
    return g.apply("add", result, g.broadcast(cx.cast(bias, cx.dtype), g.shape(result), [1]))


@translates("convolution_backward")
def convolution_backward(
    cx: Context,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Setting,
    padding: Setting,
    dilation: Setting,
    transposed: bool,
    output_padding: Setting,
    groups: Size,
    wanted: Sequence[bool],
) -> list[Value | None]:
    g, count = cx.g, cx.constant(groups)
    moves = sliding(cx, stride, padding, dilation, g.shape(x.value)[2:])
    opposite = g.convolution if transposed else g.transposed_convolution
    wide, narrow = (grad, x) if transposed else (x, grad)
    window = g.shape(weight.value)[2:]
    gradients: tuple[Callable[[], Value], ...] = (
        lambda: opposite(grad.value, weight.value, None, moves, count),
        lambda: g.convolution_weight_gradient(wide.value, narrow.value, window, moves, count),
        lambda: g.reduce(Reduction.sum, grad.value, [0, *range(2, grad.rank)]),
    )
    pairs = zip(gradients, cx.results, strict=True)
    return [None if traced is None else gradient() for gradient, traced in pairs]
