"""Embedding bags and their gradients. 16-bit rows are summed in float32."""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from crossfuse._native import DType, Expr, Reduction, Value
from crossfuse.pytorch.graphs import Untranslatable, traced
from crossfuse.pytorch.tensors import HIGHEST
from crossfuse.pytorch.translate.context import Context, Size, translates
from crossfuse.pytorch.translate.ops.indexing import checked_gather
from crossfuse.pytorch.translate.values import Tensor

_SUM, _MEAN, _MAX = range(3)


def _common_length(cx: Context, offsets: Node) -> Expr | None:
    """PyTorch passes a matrix of indices as one row, with offsets that are a range."""
    if offsets.target is not torch.ops.aten.arange.start_step or offsets.args[0] != 0:
        return None
    step = offsets.args[2] if len(offsets.args) > 2 else 1
    step = traced(step) if isinstance(step, Node) else step
    return cx.builder.sizes.one(step) if isinstance(step, int | torch.SymInt) else None


class _Bags:
    """Which bag each entry of `indices` goes to."""

    def __init__(
        self, cx: Context, indices: Tensor, offsets: Tensor, source: Node, count: Expr, padding: int
    ) -> None:
        if indices.rank != 1:
            raise Untranslatable("the indices are not one row")
        self._g = g = cx.g
        self._count, self.indices = count, cx.cast(indices, DType.i64)
        (total,) = g.shape(self.indices)
        if 0 in (total.constant, count.constant):
            raise Untranslatable("there are no bags, or nothing in them")
        self.positions, self._length = g.iota([total], 0), _common_length(cx, source)
        self._kept = None if padding < 0 else g.apply("ne", self.indices, padding)
        if self._length is not None and self._length * count == total:
            self.owners = g.reshape(g.iota([count, self._length], 0), [total])
            return
        self._length, starts = None, cx.cast(offsets, DType.i64)
        (given,) = g.shape(starts)
        earlier = g.pad(starts, g.full([], 0, DType.i64), [Expr(1)], [Expr(-1)])
        is_first = g.apply("eq", g.iota([given], 0), 0)
        in_order = g.apply("le", earlier, starts)
        limit = g.apply("select", is_first, 0, g.size(total))
        holds = g.apply("and", in_order, g.apply("le", starts, limit))
        message = "the offsets must start at 0, never fall, and stay within the indices"
        cx.builder.checks.require(cx.node, holds, message)
        starts = g.apply("min", g.apply("max", starts, 0), g.size(total))
        zeros, ones = g.full([total + 1], 0, DType.i32), g.full([given], 1, DType.i32)
        marks = g.narrow(g.scatter(zeros, ones, [starts], [0], Reduction.sum), 0, 0, total, 1)
        owners = g.apply("sub", g.cast(g.scan(Reduction.sum, marks, 0), DType.i64), 1)
        if given != count:  # The last offset ends the last bag.
            inside = g.apply("lt", owners, g.size(count))
            self._kept = inside if self._kept is None else g.apply("and", self._kept, inside)
        self.owners = g.apply("min", g.apply("max", owners, 0), g.size(count - 1))

    def beside(self, each: Value, rows: Value) -> Value:
        """Stretches a value for each row over that row."""
        return self._g.broadcast(each, self._g.shape(rows), [0])

    def masked(self, rows: Value, fill: float) -> Value:
        if self._kept is None:
            return rows
        return self._g.apply("select", self.beside(self._kept, rows), rows, fill)

    def reduce(self, reduction: Reduction, rows: Value, identity: float) -> Value:
        g, rest, rows = self._g, self._g.shape(rows)[1:], self.masked(rows, identity)
        if self._length is not None:
            return g.reduce(reduction, g.reshape(rows, [self._count, self._length, *rest]), [1])
        start = g.full([self._count, *rest], identity, g.dtype(rows))
        return g.scatter(start, rows, [self.owners], [0], reduction)

    def spread(self, each: Value) -> Value:
        """Gives each entry its bag's row."""
        return self._g.gather(each, [self.owners], [0])

    def sizes(self) -> Value:
        return self.reduce(
            Reduction.sum, self._g.full(self._g.shape(self.indices), 1, DType.i32), 0
        )

    def averaged(self, sums: Value) -> Value:
        g = self._g
        divisors = g.cast(g.apply("max", self.sizes(), 1), g.dtype(sums))
        return g.apply("div", sums, self.beside(divisors, sums))

    def maxima(self, rows: Value) -> tuple[Value, Value]:
        """And their indices. In eager, a NaN wins only if it comes first in its bag."""
        g, positions = self._g, self.beside(self.positions, rows)
        firsts = self.spread(self.reduce(Reduction.min, self.positions, HIGHEST))
        loses = g.apply("and", g.isnan(rows), g.apply("ne", positions, self.beside(firsts, rows)))
        keys = g.apply("select", loses, -math.inf, rows)
        best = self.reduce(Reduction.max, keys, -math.inf)
        wins = g.apply("or", g.apply("eq", rows, self.spread(best)), g.isnan(keys))
        winners = self.reduce(Reduction.min, g.apply("select", wins, positions, HIGHEST), HIGHEST)
        is_empty = self.beside(g.apply("eq", self.sizes(), 0), best)
        chosen = g.gather(self.indices, [g.apply("select", is_empty, 0, winners)], [0])
        return g.apply("select", is_empty, 0, best), g.apply("select", is_empty, 0, chosen)


@translates("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    cx: Context,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> list[Value]:
    """Its other results are for the backward. PyTorch leaves empty those that it does not need."""
    g = cx.g
    bags = _Bags(cx, indices, offsets, cx.node.args[2], cx.shape[0], padding)
    rows = g.widen(checked_gather(cx, table.value, [bags.indices], [0]))
    nothing = chosen = g.full([], 0, DType.i64)
    if weights is not None:
        rows = g.apply("mul", rows, bags.beside(g.widen(weights.value), rows))
    if mode == _MAX:
        result, chosen = bags.maxima(rows)
    else:
        result = bags.reduce(Reduction.sum, rows, 0)
        result = bags.averaged(result) if mode == _MEAN else result
    (entries,), (listed,) = (cx.builder.sizes.many(x.shape) for x in cx.results[1:3])
    sizes = g.pad(bags.sizes(), g.full([], 0, DType.i32), [Expr(0)], [listed - cx.shape[0]])
    return [result, nothing if entries == 0 else bags.owners, sizes, chosen]


@translates("_embedding_bag_backward")
def table_gradient(
    cx: Context,
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    owners: Tensor,
    sizes: Tensor,
    chosen: Tensor,
    length: Size,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Value:
    if scale_by_frequency:
        raise Untranslatable("eager's kernels disagree on scaling by frequency")
    g, shares = cx.g, cx.g.widen(grad.value)
    bags = _Bags(cx, indices, offsets, cx.node.args[2], g.shape(shares)[0], padding)
    zeros = g.full(cx.shape, 0, g.dtype(shares))
    if mode == _MAX:
        is_empty = bags.beside(g.apply("eq", bags.sizes(), 0), shares)
        rows = g.apply("select", is_empty, 0, cx.cast(chosen, DType.i64))
        shares, places = g.apply("select", is_empty, 0, shares), [rows, g.iota(g.shape(rows), 1)]
        return g.scatter(zeros, shares, places, [0, 1], Reduction.sum)
    shares = bags.spread(bags.averaged(shares) if mode == _MEAN else shares)
    if weights is not None:
        shares = g.apply("mul", shares, bags.beside(g.widen(weights.value), shares))
    return g.scatter(zeros, bags.masked(shares, 0), [bags.indices], [0], Reduction.sum)


@translates("_embedding_bag_per_sample_weights_backward")
def weights_gradient(
    cx: Context,
    grad: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    owners: Tensor,
    mode: int,
    padding: int = -1,
) -> Value:
    g, shares = cx.g, cx.g.widen(grad.value)
    bags = _Bags(cx, indices, offsets, cx.node.args[3], g.shape(shares)[0], padding)
    rows = g.widen(g.gather(table.value, [bags.indices], [0]))
    return bags.masked(g.reduce(Reduction.sum, g.apply("mul", rows, bags.spread(shares)), [1]), 0)
