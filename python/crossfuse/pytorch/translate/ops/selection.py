"""Ops whose result has a size that depends on data.

By the time that one is translated, an earlier graph has computed that size: see counts.py. Each
still checks it, since the user may have promised a size instead.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from crossfuse._native import DType, Expr, Graph, Reduction, Value
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.operators import library
from crossfuse.pytorch.translate.context import (
    TRANSLATIONS,
    Context,
    Size,
    Translation,
    translates,
)
from crossfuse.pytorch.translate.values import Tensor

_NEGATIVE_REPEATS = "repeats can not be negative"
_NEGATIVE_BINS = "bincount only supports 1-d non-negative integral inputs."


def _flat(g: Graph, x: Value) -> Value:
    return g.reshape(x, [functools.reduce(operator.mul, g.shape(x), Expr(1))])


def _total(g: Graph, x: Value) -> Value:
    return g.reduce(Reduction.sum, g.cast(x, DType.i64), range(len(g.shape(x))))


def _running_total(g: Graph, x: Value) -> Value:
    return g.scan(Reduction.sum, g.cast(x, DType.i64), 0)


def _expect(cx: Context, counted: Value, size: Expr) -> None:
    holds = cx.g.apply("eq", counted, cx.g.size(size))
    cx.builder.checks.require(cx.node, holds, "its result does not have the size that was given")


def _compact(g: Graph, x: Value, chosen: Value, size: Expr, fill: int = 0) -> Value:
    """The first `size` chosen elements of a row. All the others are written to one spare place."""
    place = g.apply("min", g.apply("sub", _running_total(g, chosen), 1), g.size(size))
    place = g.apply("select", chosen, place, g.size(size))
    written = g.scatter(g.full([size + 1], fill, g.dtype(x)), x, [place], [0], None)
    return g.narrow(written, 0, 0, size, 1)


def _coordinates(cx: Context, x: Tensor) -> tuple[Value, Value]:
    """Those of the elements that are not zero, and which rows of the result have one."""
    g, count = cx.g, cx.shape[0]
    chosen = _flat(g, cx.cast(x, DType.bool))
    places = _compact(g, g.iota(g.shape(chosen), 0), chosen, count, fill=-1)
    rest, columns = g.reshape(places, [count, 1]), list[Value]()
    for size in reversed(g.shape(x.value)[1:]):
        columns.insert(0, g.apply("rem", rest, g.size(size.max(1))))
        rest = g.apply("div", rest, g.size(size.max(1)))
    joined = g.cat([rest, *columns], 1) if x.rank else g.full([count, 0], 0, DType.i64)
    return joined, g.broadcast(g.apply("le", 0, places), cx.shape, [0])


def _count_nonzero(cx: Context, x: Tensor) -> Value:
    return _total(cx.g, cx.cast(x, DType.bool))


@translates("nonzero")
def nonzero(cx: Context, x: Tensor) -> Value:
    _expect(cx, _count_nonzero(cx, x), cx.shape[0])
    return _coordinates(cx, x)[0]


@translates("nonzero_static")
def nonzero_static(cx: Context, x: Tensor, *, size: Size, fill_value: int = -1) -> Value:
    coordinates, found = _coordinates(cx, x)
    return cx.g.apply("select", found, coordinates, fill_value)


def _natural(cx: Context, x: Tensor, message: str) -> Value:
    g, value = cx.g, _flat(cx.g, cx.cast(x, DType.i64))
    if x.meta.is_floating_point() or x.dtype == DType.bool or x.rank != 1:
        raise Untranslatable("it takes a row of integers")
    cx.builder.checks.require(cx.node, g.apply("le", 0, value), message)
    return g.apply("max", value, 0)


def _count_repeats(cx: Context, repeats: Tensor) -> Value:
    return _total(cx.g, _natural(cx, repeats, _NEGATIVE_REPEATS))


@translates("repeat_interleave.Tensor")
def repeat_interleave(cx: Context, repeats: Tensor, **_: Any) -> Value:
    """Each position's element is the number of runs that have ended before it."""
    g, size = cx.g, cx.shape[0]
    lengths = _natural(cx, repeats, _NEGATIVE_REPEATS)
    _expect(cx, _total(g, lengths), size)
    ends = g.apply("min", _running_total(g, lengths), g.size(size))
    ones = g.full(g.shape(ends), 1, DType.i64)
    marks = g.scatter(g.full([size + 1], 0, DType.i64), ones, [ends], [0], Reduction.sum)
    return _running_total(g, g.narrow(marks, 0, 0, size, 1))


def _count_bins(cx: Context, x: Tensor, least: Size) -> Value:
    g = cx.g
    ends = g.apply("add", _natural(cx, x, _NEGATIVE_BINS), 1)
    return g.reduce(Reduction.max, g.pad(ends, g.size(cx.size(least)), [0], [1]), [0])


@translates("bincount")
def bincount(cx: Context, x: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Value:
    g, bins = cx.g, _natural(cx, x, _NEGATIVE_BINS)
    if weights is not None:
        raise Untranslatable("the type of its result depends on whether it has elements")
    _expect(cx, _count_bins(cx, x, minlength), cx.shape[0])
    ones = g.full(g.shape(bins), 1, cx.dtype)
    return g.scatter(g.full(cx.shape, 0, cx.dtype), ones, [bins], [0], Reduction.sum)


def _starts_run(g: Graph, row: Value) -> Value:
    previous = g.pad(row, g.full([], 0, g.dtype(row)), [1], [-1])
    return g.apply("or", g.apply("eq", g.iota(g.shape(row), 0), 0), g.apply("ne", row, previous))


def _count_runs(cx: Context, x: Tensor) -> Value:
    return _total(cx.g, _starts_run(cx.g, _flat(cx.g, x.value)))


@translates("unique_consecutive")
def unique_consecutive(
    cx: Context,
    x: Tensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: Size | None = None,
) -> list[Value]:
    if dim is not None:
        raise Untranslatable("it compares whole slices")
    g, size, row = cx.g, cx.shape[0], _flat(cx.g, x.value)
    starts = _starts_run(g, row)
    _expect(cx, _total(g, starts), size)
    run = g.apply("sub", _running_total(g, starts), 1)
    ones, nothing = g.full(g.shape(row), 1, DType.i64), g.full([], 0, DType.i64)
    counts = g.scatter(g.full([size], 0, DType.i64), ones, [run], [0], Reduction.sum)
    return [
        _compact(g, row, starts, size),
        run if return_inverse else nothing,
        counts if return_counts else nothing,
    ]


_COUNTS: dict[str, Callable[[Context, Tensor, Size], Value]] = {
    "nonzero": lambda cx, x, _: _count_nonzero(cx, x),
    "repeat_interleave": lambda cx, x, _: _count_repeats(cx, x),
    "bincount": _count_bins,
    "unique_consecutive": lambda cx, x, _: _count_runs(cx, x),
}
library.define("result_size(Tensor x, str op, SymInt least) -> Tensor")
library.impl(
    "result_size",
    lambda x, op, least: x.new_tensor(max(len(getattr(torch, op)(x)), least), dtype=torch.int64),
    "CompositeExplicitAutograd",
)
library.impl("result_size", lambda x, *_: x.new_empty((), dtype=torch.int64), "Meta")
# The length of the result of torch's function of that name, or `least` if that is more.
RESULT_SIZE = torch.ops.crossfuse.result_size.default
TRANSLATIONS[RESULT_SIZE] = Translation(
    lambda cx, x, op, least: _COUNTS[op](cx, x, least), view=False
)


def assign_masked(cx: Context, x: Tensor, dim: int, mask: Tensor, source: Tensor) -> list[Value]:
    """For `x[..., mask, ...] = source`: where it writes, and what. Both have x's shape."""
    g, shape, end = cx.g, cx.shape, dim + mask.rank
    chosen = cx.cast(mask, DType.bool)
    sizes = g.shape(source.value)
    sizes = ([Expr(1)] * x.rank + sizes)[len(sizes) + mask.rank - 1 :]
    values, count = g.reshape(cx.cast(source, x.dtype), sizes), sizes[dim]
    if count == Expr(1):
        values = g.reshape(values, [*sizes[:dim], *[Expr(1)] * mask.rank, *sizes[dim + 1 :]])
    else:
        # A single value serves any number of places, and a spare one serves those not chosen.
        total, last = _total(g, chosen), g.size((count - 1).max(0))
        fits = g.apply("or", g.apply("eq", total, g.size(count)), g.apply("eq", g.size(count), 1))
        message = "shape mismatch: the values cannot be broadcast to what the mask selects"
        cx.builder.checks.require(cx.node, fits, message)
        place = g.apply("max", g.apply("sub", _running_total(g, _flat(g, chosen)), 1), 0)
        place = g.reshape(g.apply("min", place, last), g.shape(chosen))
        spare = [int(d == dim) for d in range(len(sizes))]
        padded = g.pad(values, g.full([], 0, x.dtype), [0] * len(sizes), spare)
        order = [*range(mask.rank, end), *range(mask.rank), *range(end, x.rank)]
        values = g.permute(g.gather(padded, [place], [dim]), order)
    return [g.broadcast(chosen, shape, list(range(dim, end))), g.broadcast_to(values, shape)]
