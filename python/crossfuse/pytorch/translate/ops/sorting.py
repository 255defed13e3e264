"""Sorts, and the ops that pick elements by their rank."""

from __future__ import annotations

from typing import Any

from crossfuse._native import DType, Expr, Graph, Reduction, Value
from crossfuse.pytorch.graphs import BetterInLibrary, Untranslatable
from crossfuse.pytorch.tensors import FLOATS, hint
from crossfuse.pytorch.translate.context import Context, Size, translates
from crossfuse.pytorch.translate.values import Tensor

# On a GPU, a generated sort saves launches where one block holds a row, or few ranks are merged.
# PyTorch's radix sort keeps the rest.
_LONGEST_ROW_IN_A_BLOCK, _FEW_RANKS = 2048, 256


def _take(g: Graph, x: Value, positions: Value, axis: int) -> Value:
    shape = g.shape(positions)
    index = [positions if d == axis else g.iota(shape, d) for d in range(len(shape))]
    return g.gather(x, index, range(len(shape)))


def _unit(g: Graph, reduced: Value, axis: int) -> Value:
    """Gives a reduction's result its dim back, with size 1."""
    shape = g.shape(reduced)
    return g.reshape(reduced, [*shape[:axis], 1, *shape[axis:]])


class _Rows:
    """A tensor's rows along a dim, or else all of its elements as one row."""

    def __init__(self, cx: Context, x: Tensor, dim: Size | None) -> None:
        self.g, self.is_float = cx.g, x.dtype in FLOATS
        self.axis = 0 if dim is None else cx.dim(x, dim)
        length = x.meta.numel() if dim is None or not x.rank else x.meta.shape[self.axis]
        self.length = cx.builder.sizes.one(length)
        self.value = cx.g.reshape(x.value, [self.length]) if dim is None else cx.at_least_1d(x)
        known = hint(length)
        self._is_long = not x.meta.is_cpu and (known is None or known > _LONGEST_ROW_IN_A_BLOCK)

    def argsort(self, first: Expr, count: Expr, descending: bool = False) -> Value:
        if self._is_long and (first + count).highest > _FEW_RANKS:
            raise BetterInLibrary("its rows are long")
        return self.g.argsort(self.value, self.axis, descending, first, count)

    def with_elements(self, positions: Value) -> list[Value]:
        return [_take(self.g, self.value, positions, self.axis), positions]


@translates("sort sort.stable")
def sort(cx: Context, x: Tensor, dim: Size = -1, descending: bool = False, **_: Any) -> list[Value]:
    rows = _Rows(cx, x, dim)
    return rows.with_elements(rows.argsort(Expr(0), rows.length, descending))


@translates("topk")
def topk(
    cx: Context, x: Tensor, k: Size, dim: Size = -1, largest: bool = True, *_: Any
) -> list[Value]:
    rows = _Rows(cx, x, dim)
    return rows.with_elements(rows.argsort(Expr(0), cx.size(k), largest))


@translates("kthvalue")
def kthvalue(cx: Context, x: Tensor, k: Size, dim: Size = -1, *_: Any) -> list[Value]:
    rows = _Rows(cx, x, dim)
    return rows.with_elements(rows.argsort(cx.size(k) - 1, Expr(1)))


@translates("median.dim")
def median(cx: Context, x: Tensor, dim: Size | None, *_: Any) -> list[Value]:
    """The lower of two middle elements, or the first NaN."""
    g, rows = cx.g, _Rows(cx, x, dim)
    middle = rows.argsort((rows.length - 1) // 2, Expr(1))
    if rows.is_float:
        largest = _unit(g, g.reduce(Reduction.argmax, rows.value, [rows.axis]), rows.axis)
        middle = g.apply("select", g.isnan(rows.with_elements(largest)[0]), largest, middle)
    return rows.with_elements(middle)


@translates("nanmedian.dim")
def nanmedian(cx: Context, x: Tensor, dim: Size | None, *_: Any) -> list[Value]:
    g, rows = cx.g, _Rows(cx, x, dim)
    if not rows.is_float:
        return median(cx, x, dim)
    is_number = g.cast(g.apply("eq", rows.value, rows.value), DType.i64)
    numbers = _unit(g, g.reduce(Reduction.sum, is_number, [rows.axis]), rows.axis)
    counted = g.apply("select", g.apply("eq", numbers, 0), g.size(rows.length), numbers)
    rank = g.apply("shr", g.apply("sub", counted, 1), 1)
    return rows.with_elements(_take(g, rows.argsort(Expr(0), rows.length), rank, rows.axis))


@translates("median")
def median_of_all(cx: Context, x: Tensor) -> Value:
    return median(cx, x, None)[0]


@translates("nanmedian")
def nanmedian_of_all(cx: Context, x: Tensor) -> Value:
    return nanmedian(cx, x, None)[0]


@translates("mode")
def mode(cx: Context, x: Tensor, dim: Size = -1, *_: Any) -> list[Value]:
    """The least of the most frequent elements, where it last occurs."""
    g, rows = cx.g, _Rows(cx, x, dim)
    if rows.is_float or not x.meta.is_cpu:
        raise Untranslatable("its choice depends on eager's own order of NaNs and of ties")
    axis = rows.axis
    ordered, order = rows.with_elements(rows.argsort(Expr(0), rows.length))
    rank = g.iota(g.shape(order), axis)
    previous = _take(g, ordered, g.apply("max", g.apply("sub", rank, 1), 0), axis)
    starts = g.scan(
        Reduction.max, g.apply("select", g.apply("eq", ordered, previous), 0, rank), axis
    )
    longest = g.reduce(Reduction.argmax, g.apply("sub", rank, starts), [axis])
    return rows.with_elements(_take(g, order, _unit(g, longest, axis), axis))
