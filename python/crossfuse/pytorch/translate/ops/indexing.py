"""Reads and writes at positions that come from tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from crossfuse._native import DType, Expr, Reduction, Value
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.operators import UNCHECKED, packet_of
from crossfuse.pytorch.tensors import FLOATS, hint
from crossfuse.pytorch.translate.context import Context, Operand, Size, translates
from crossfuse.pytorch.translate.ops import narrow_scatter, selection
from crossfuse.pytorch.translate.values import Tensor

Indices = Sequence[Tensor | None]
_MASKS = (DType.bool, DType.u8)
_COMBINERS = {
    "add": Reduction.sum,
    "sum": Reduction.sum,
    "mean": Reduction.sum,
    "multiply": Reduction.prod,
    "prod": Reduction.prod,
    "amax": Reduction.max,
    "amin": Reduction.min,
}


def _combiner(name: str | None, dtype: DType) -> Reduction | None:
    combiner = _COMBINERS[name] if name else None
    if dtype == DType.bool:
        return {Reduction.sum: Reduction.max, Reduction.prod: Reduction.min, None: None}.get(
            combiner, combiner
        )
    return combiner


def _result_order(index_rank: int, position: int, rank: int) -> list[int]:
    """Moves the leading dims of a gather, which are the indices', to where PyTorch has them."""
    rest = range(index_rank, rank)
    return [*rest[:position], *range(index_rank), *rest[position:]]


def _checked(
    cx: Context, result: Value, x: Value, positions: list[Value], dims: list[int]
) -> Value:
    """Eager checks every index, and fusion only those whose elements are read."""
    g = cx.g
    if packet_of(cx.node.target) not in UNCHECKED and Expr(0) not in g.shape(result):
        table = g.full([g.shape(x)[dim] for dim in dims], 0, DType.bool)
        cx.builder.checks.add(g.gather(table, positions, range(len(dims))), unless_computed=result)
    return result


def checked_gather(cx: Context, x: Value, positions: list[Value], dims: list[int]) -> Value:
    return _checked(cx, cx.g.gather(x, positions, dims), x, positions, dims)


def _scatter(
    cx: Context,
    x: Value,
    updates: Value,
    positions: list[Value],
    dims: list[int],
    combiner: Reduction | None,
    traced_shape: Sequence[Any],
) -> Value:
    """`traced_shape` has the sizes of the updates, in any order."""
    count = math.prod(hint(size) or 1 for size in traced_shape)
    result = narrow_scatter.scatter(cx, x, updates, positions, dims, combiner, count)
    return _checked(cx, result, x, positions, dims)


def _from_front(cx: Context, position: Value, size: Expr) -> Value:
    """Counts a negative position from the end."""
    g = cx.g
    wrapped = g.apply("add", position, g.size(size))
    # One that is too far below zero stays as it is, for the error to quote.
    wraps = g.apply("and", g.apply("lt", position, 0), g.apply("le", 0, wrapped))
    return g.apply("select", wraps, wrapped, position)


@translates("embedding")
def embedding(cx: Context, table: Tensor, indices: Tensor, *_: Any) -> Value:
    return checked_gather(cx, table.value, [cx.cast(indices, DType.i64)], [0])


@translates("index_select")
def index_select(cx: Context, x: Tensor, dim: Size, indices: Tensor) -> Value:
    axis = cx.dim(x, dim)
    picked = checked_gather(cx, cx.at_least_1d(x), [cx.at_least_1d(indices, DType.i64)], [axis])
    return cx.g.permute(picked, _result_order(1, axis, max(x.rank, 1)))


def _update_along(cx: Context, x: Tensor, dim: Size, indices: Tensor, source: Value) -> list[Any]:
    """The arguments of a scatter of whole slices along a dim, but for the combiner."""
    g, axis = cx.g, cx.dim(x, dim)
    target, positions = cx.at_least_1d(x), cx.at_least_1d(indices, DType.i64)
    shape = g.shape(target)
    shape[axis] = g.shape(positions)[0]
    order = [axis, *(d for d in range(len(shape)) if d != axis)]
    return [target, g.permute(g.reshape(source, shape), order), [positions], [axis]]


@translates("index_copy")
def index_copy(cx: Context, x: Tensor, dim: Size, indices: Tensor, source: Tensor) -> Value:
    target, updates, positions, dims = _update_along(cx, x, dim, indices, source.value)
    return _scatter(cx, target, updates, positions, dims, None, source.meta.shape)


@translates("index_add")
def index_add(
    cx: Context, x: Tensor, dim: Size, indices: Tensor, source: Tensor, *, alpha: Operand = 1
) -> Value:
    scaled = source.value
    if alpha != 1:
        op = "and" if x.dtype == DType.bool else "mul"
        scaled = cx.g.apply(op, scaled, cx.cast(alpha, x.dtype))
    target, updates, positions, dims = _update_along(cx, x, dim, indices, scaled)
    combiner = _combiner("sum", x.dtype)
    return _scatter(cx, target, updates, positions, dims, combiner, source.meta.shape)


@translates("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(cx: Context, x: Tensor, dim: Size, indices: Tensor, fill: Operand) -> Value:
    g, axis, target = cx.g, cx.dim(x, dim), cx.at_least_1d(x)
    shape = g.shape(target)
    positions = _from_front(cx, cx.at_least_1d(indices, DType.i64), shape.pop(axis))
    updates = g.broadcast_to(cx.fill(fill, x.dtype), g.shape(positions) + shape)
    return _scatter(cx, target, updates, [positions], [axis], None, ())


def _coordinates(cx: Context, x: Tensor, dim: Size, indices: Tensor) -> list[Value]:
    """For gather and scatter: the index along `dim`, and each element's own along the others."""
    axis, along = cx.dim(x, dim), cx.at_least_1d(indices, DType.i64)
    shape = cx.g.shape(along)
    return [along if d == axis else cx.g.iota(shape, d) for d in range(len(shape))]


def _is_empty(cx: Context, x: Tensor) -> bool:
    return Expr(0) in cx.g.shape(x.value)


@translates("gather")
def gather(cx: Context, x: Tensor, dim: Size, indices: Tensor, **_: Any) -> Value:
    if _is_empty(cx, indices):
        return cx.g.full([], 0, x.dtype)
    coordinates = _coordinates(cx, x, dim, indices)
    return checked_gather(cx, cx.at_least_1d(x), coordinates, list(range(len(coordinates))))


@translates("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter(
    cx: Context,
    x: Tensor,
    dim: Size,
    indices: Tensor,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if _is_empty(cx, indices):
        return x.value
    g, coordinates = cx.g, _coordinates(cx, x, dim, indices)
    shape = g.shape(coordinates[0])
    dims = list(range(len(shape)))
    if isinstance(source, Tensor):
        updates = cx.at_least_1d(source, x.dtype)
        for d, size in enumerate(shape):
            updates = g.narrow(updates, d, 0, size, 1)
    else:
        updates = g.broadcast_to(cx.fill(source, x.dtype), shape)

    target, combiner = cx.at_least_1d(x), _combiner(reduce, x.dtype)
    if not include_self:
        # An extreme may start from any of its updates; a sum or product needs its identity.
        identities = {Reduction.sum: 0, Reduction.prod: 1}
        first = g.full(shape, identities[combiner], x.dtype) if combiner in identities else updates
        target = g.scatter(target, first, coordinates, dims, None)
    result = _scatter(cx, target, updates, coordinates, dims, combiner, indices.meta.shape)
    if reduce != "mean":
        return result
    counts = g.full(g.shape(target), int(include_self), DType.i32 if x.dtype in FLOATS else x.dtype)
    ones = g.full(shape, 1, g.dtype(counts))
    counts = g.cast(g.scatter(counts, ones, coordinates, dims, Reduction.sum), x.dtype)
    counts = g.apply("select", g.apply("eq", counts, 0), 1, counts)
    return g.apply("div", result, counts) if x.dtype in FLOATS else g.floor_divide(result, counts)


translates("scatter_add")(lambda cx, x, dim, at, source: scatter(cx, x, dim, at, source, "sum"))


class _Bracket:
    """The tensors in x[...]: broadcast together, with negative positions counted from the end."""

    def __init__(self, cx: Context, x: Tensor, indices: Indices) -> None:
        g = cx.g
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        if not given or any(index.dtype in _MASKS for index in given.values()):
            raise Untranslatable("how many elements a mask selects depends on data")
        self.dims = list(given)
        rank = max(index.rank for index in given.values())
        shape: list[Any] = [1] * rank
        for index in given.values():
            for d, size in enumerate(index.meta.shape, rank - index.rank):
                shape[d] = size if hint(shape[d]) == 1 else shape[d]

        self.positions = []
        for dim, index in given.items():
            position = cx.operand(index, DType.i64, shape)
            self.positions.append(_from_front(cx, position, g.shape(x.value)[dim]))
        # Tensors that stand side by side put their dims in that place, and others at the front.
        adjacent = self.dims[-1] - self.dims[0] + 1 == len(self.dims)
        rest = [size for dim, size in enumerate(x.meta.shape) if dim not in given]
        self.order = _result_order(rank, self.dims[0] if adjacent else 0, rank + len(rest))
        self.shape = [(shape + rest)[dim] for dim in self.order]


@translates("index.Tensor _unsafe_index.Tensor")
def index(cx: Context, x: Tensor, indices: Indices) -> Value:
    bracket = _Bracket(cx, x, indices)
    return cx.g.permute(checked_gather(cx, x.value, bracket.positions, bracket.dims), bracket.order)


@translates("index_put _unsafe_index_put")
def index_put(
    cx: Context, x: Tensor, indices: Indices, source: Tensor, accumulate: bool = False
) -> Value:
    g = cx.g
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in _MASKS:
        chosen, values = selection.assign_masked(cx, x, *given[0], source)
        if accumulate:
            values = g.apply("or" if x.dtype == DType.bool else "add", x.value, values)
        return g.apply("select", chosen, values, x.value)

    bracket = _Bracket(cx, x, indices)
    shape = cx.builder.sizes.many(bracket.shape)
    updates = g.broadcast_to(cx.operand(source, x.dtype, bracket.shape), shape)
    updates = g.permute(updates, [bracket.order.index(dim) for dim in range(len(shape))])
    combiner = _combiner("sum" if accumulate else None, x.dtype)
    return _scatter(cx, x.value, updates, bracket.positions, bracket.dims, combiner, bracket.shape)
