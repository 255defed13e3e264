"""Max and average pooling over the last two or three dims, and their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from crossfuse._native import DType, Expr, Reduction, Value
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.operators import overloads
from crossfuse.pytorch.tensors import FLOATS
from crossfuse.pytorch.translate.context import Context, Size, translates
from crossfuse.pytorch.translate.values import Tensor

Setting = Sequence[Size] | Size
_3D = overloads(
    "avg_pool3d avg_pool3d_backward max_pool3d_with_indices max_pool3d_with_indices_backward"
)


class _Windows:
    """The geometry of a pooling from `source` to `pooled`, which are shapes."""

    def __init__(
        self,
        cx: Context,
        source: list[Expr],
        pooled: list[Expr],
        size: Setting,
        step: Setting,
        padding: Setting,
        dilation: Setting = 1,
    ) -> None:
        self.g = cx.g
        self.count = 3 if cx.node.target in _3D else 2
        self.first = len(source) - self.count
        self.lengths, self.counts = source[self.first :], pooled[self.first :]

        def spread(setting: Setting) -> list[int]:
            listed = setting if isinstance(setting, Sequence) else [setting]
            return [cx.constant(n) for n in listed] * (self.count // len(listed))

        self.sizes, self.steps = spread(size), spread(step or size)
        self.paddings, self.dilations = spread(padding), spread(dilation)
        self.dims = list(range(len(source), len(source) + self.count))

    def of(self, x: Value, fill: float) -> Value:
        """x's windows, whose own dims come last."""
        g, first = self.g, len(self.g.shape(x)) - self.count
        after = [
            (self.counts[i] - 1) * self.steps[i]
            + (self.sizes[i] - 1) * self.dilations[i]
            + (1 - self.paddings[i] - self.lengths[i])
            for i in range(self.count)
        ]
        outer: list[Any] = [0] * first
        x = g.pad(x, g.full([], fill, g.dtype(x)), outer + self.paddings, outer + after)
        for i, count in enumerate(self.counts):
            x = g.windows(x, first + i, count, self.sizes[i], self.steps[i], self.dilations[i])
        return x

    def starts(self, i: int) -> Value:
        """Where each window starts along pooled dim i. In the padding it is negative."""
        scaled = self.g.apply("mul", self.g.iota(self.counts, i), self.steps[i])
        return self.g.apply("sub", scaled, self.paddings[i])

    def divisor(self, dtype: DType, with_padding: bool, override: int | None) -> Value:
        g, extents = self.g, []
        if override is not None:
            return g.full([], override, dtype)
        for i, length in enumerate(self.lengths):
            margin, start = self.paddings[i] if with_padding else 0, self.starts(i)
            end = g.apply("min", g.apply("add", start, self.sizes[i]), g.size(length + margin))
            extents.append(g.apply("sub", end, g.apply("max", start, -margin)))
        return g.cast(functools.reduce(functools.partial(g.apply, "mul"), extents), dtype)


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
    g = cx.g
    geometry = _Windows(cx, g.shape(x.value), cx.shape, size, step, padding, dilation)
    windows = geometry.of(_floats(x), -math.inf)
    winner = g.reduce(Reduction.argmax, windows, geometry.dims)
    position = g.full([], 0, DType.i64)
    for i, length in enumerate(geometry.lengths):
        within = g.apply("div", winner, math.prod(geometry.sizes[i + 1 :]))
        within = g.apply("mul", g.apply("rem", within, geometry.sizes[i]), geometry.dilations[i])
        along = g.apply("add", geometry.starts(i), within)
        # Padding wins a window that holds only -inf, where eager names its first real element.
        first_real = g.remainder(along, g.full([], geometry.dilations[i], DType.i64))
        along = g.apply("select", g.apply("lt", along, 0), first_real, along)
        position = g.apply("add", g.apply("mul", position, g.size(length)), along)
    return g.reduce(Reduction.max, windows, geometry.dims), position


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
    g = cx.g
    geometry = _Windows(cx, g.shape(x.value), cx.shape, size, step, padding)
    sums = g.reduce(Reduction.sum, geometry.of(g.widen(_floats(x)), 0), geometry.dims)
    return g.apply("div", sums, geometry.divisor(g.dtype(sums), with_padding, divisor))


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
    g = cx.g
    geometry = _Windows(cx, cx.shape, g.shape(grad.value), size, step, padding)
    shares = g.widen(_floats(grad))
    dtype = g.dtype(shares)
    shares = g.apply("div", shares, geometry.divisor(dtype, with_padding, divisor))
    # Put each share where its window starts. An element then sums those that start shortly before.
    for i, length in enumerate(geometry.lengths):
        dim, width, stride = geometry.first + i, geometry.sizes[i], geometry.steps[i]
        shape = g.shape(shares)
        shape[dim] = (length + geometry.paddings[i]).max(geometry.counts[i] * stride) + width - 1
        starts = g.replace_slice(g.full(shape, 0, dtype), shares, dim, width - 1, stride)
        starts = g.narrow(starts, dim, geometry.paddings[i], length + width - 1, 1)
        shares = g.reduce(Reduction.sum, g.windows(starts, dim, length, width, 1, 1), [x.rank])
    return shares
