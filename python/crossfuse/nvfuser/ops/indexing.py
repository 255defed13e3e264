"""Reads and writes at positions that come from data."""

from __future__ import annotations

import math
from collections.abc import Sequence

from crossfuse._native import DType, Expr, Reduction, Value
from crossfuse.errors import InvalidArgumentError
from crossfuse.nvfuser.builder import Builder, Operand, Size, Term, op, product
from crossfuse.nvfuser.dtypes import is_integer


def _positions(b: Builder, index: Operand) -> Value:
    if not is_integer(b.dtype(index)):
        raise InvalidArgumentError(f"an index is an integer, not {b.dtype(index).name}")
    return b.cast(index, DType.i64)


def _coordinates(b: Builder, positions: Value, dim: int) -> tuple[list[Value], Sequence[int]]:
    """The positions along `dim`, and each element's own along the other dims."""
    shape = b.g.shape(positions)
    dims = range(len(shape))
    return [positions if d == dim else b.g.iota(shape, d) for d in dims], list(dims)


def _shared_dim(b: Builder, arg: Term, index: Term, dim: int) -> int:
    rank, index_rank = len(b.shape(arg)), len(b.shape(index))
    if rank != index_rank:
        raise InvalidArgumentError(f"the tensor has rank {rank}, but its index {index_rank}")
    return b.dim(dim, rank)


@op("index_select")
def index_select(b: Builder, arg: Term, index: Term, dim: int) -> Term:
    """A script that was printed from nvFuser's IR has the index broadcast to the operand's rank."""
    rank = len(b.shape(arg))
    axis = b.dim(dim, rank)
    positions = b.g.reshape(_positions(b, index), [product(b.shape(index))])
    picked = b.g.gather(arg.value, [positions], [axis])
    return Term(b.g.permute(picked, [*range(1, axis + 1), 0, *range(axis + 1, rank)]))


@op("select")
def select(b: Builder, arg: Term, index: Operand, dim: int) -> Term:
    axis = b.dim(dim, len(b.shape(arg)))
    return Term(b.g.gather(arg.value, [_positions(b, index)], [axis]))


@op("gather", arg1="arg")
def gather(b: Builder, arg: Term, index: Term, dim: int) -> Term:
    axis = _shared_dim(b, arg, index, dim)
    return Term(b.g.gather(arg.value, *_coordinates(b, _positions(b, index), axis)))


@op("take_along_axis", arg1="arg")
def take_along_axis(b: Builder, arg: Term, index: Term, dim: int) -> Term:
    """Unlike gather, it broadcasts the other dims, and counts a negative index from the end."""
    g, axis, own = b.g, _shared_dim(b, arg, index, dim), b.shape(arg)
    shape = [own[d] if d != axis and n == 1 else n for d, n in enumerate(b.shape(index))]
    source = g.broadcast_to(arg.value, [*shape[:axis], own[axis], *shape[axis + 1 :]])
    at = g.broadcast_to(_positions(b, index), shape)
    at = g.apply("select", g.apply("lt", at, 0), g.apply("add", at, g.size(own[axis])), at)
    return Term(g.gather(source, *_coordinates(b, at, axis)))


@op("argsort")
def argsort(
    b: Builder, arg: Term, dim: int, descending: bool = False, stable: bool = False
) -> Term:
    axis = b.dim(dim, len(b.shape(arg)))
    return Term(b.g.argsort(arg.value, axis, descending, Expr(0), b.shape(arg)[axis]))


@op("topk")
def topk(
    b: Builder, arg: Term, k: Size, dim: int = -1, largest: bool = True, sorted: bool = False
) -> tuple[Term, Term]:
    axis = b.dim(dim, len(b.shape(arg)))
    positions = b.g.argsort(arg.value, axis, largest, Expr(0), b.size(k))
    return Term(b.g.gather(arg.value, *_coordinates(b, positions, axis))), Term(positions)


@op("scatter", arg1="arg")
def scatter(b: Builder, arg: Term, index: Term, src: Operand, dim: int) -> Term:
    axis, shape = _shared_dim(b, arg, index, dim), b.shape(index)
    updates = b.cast(src, b.dtype(arg))
    if b.g.shape(updates):
        for d, size in enumerate(shape):
            updates = b.g.narrow(updates, d, 0, size, 1)
    coordinates, dims = _coordinates(b, _positions(b, index), axis)
    return Term(b.g.scatter(arg.value, b.g.broadcast_to(updates, shape), coordinates, dims, None))


@op("index_put_accumulate")
def index_put_accumulate(b: Builder, acc: Term, index: Term, value: Term) -> Term:
    count = product(b.shape(index))
    rows = b.g.reshape(b.cast(value, b.dtype(acc)), [count, *b.shape(acc)[1:]])
    positions = b.g.reshape(_positions(b, index), [count])
    return Term(b.g.scatter(acc.value, rows, [positions], [0], Reduction.sum))


@op("embedding_fwd")
def embedding(
    b: Builder,
    input: Term,
    weight: Term,
    padding_idx: Operand | None = None,
    max_norm: Operand | None = None,
    norm_type: Operand | None = None,
    scale_grad_by_freq: Operand | None = None,
    sparse: Operand | None = None,
) -> Term:
    """Only max_norm bears on a forward pass. As in PyTorch, it shortens the weight's own rows."""
    g, positions = b.g, _positions(b, input)
    rows = g.gather(b.tensor(weight), [positions], [0])
    if max_norm is None:
        return Term(rows)
    wide, shape = g.widen(rows), g.shape(rows)
    norms = _norms(b, wide, 2.0 if norm_type is None else norm_type)
    norms = g.broadcast(g.widen(g.cast(norms, g.dtype(rows))), shape, list(range(len(shape) - 1)))
    limit = b.cast(max_norm, g.dtype(wide))
    shortened = g.apply("mul", wide, g.apply("div", limit, g.apply("add", norms, 1e-7)))
    rows = g.apply("select", g.apply("lt", limit, norms), g.cast(shortened, g.dtype(rows)), rows)
    if weight.is_input and weight.value.id not in b.updated:
        b.update(weight, g.scatter(weight.value, rows, [positions], [0], None))
    return Term(rows)


def _norms(b: Builder, rows: Value, order: Operand) -> Value:
    g, last = b.g, [len(b.g.shape(rows)) - 1]
    sizes, power = g.apply("abs", rows), b.cast(order, g.dtype(rows))
    if b.term(order).number == 2:
        return g.apply("sqrt", g.reduce(Reduction.sum, g.apply("mul", rows, rows), last))
    total = g.reduce(Reduction.sum, g.apply("pow", sizes, power), last)
    norms = g.apply("pow", total, g.apply("div", 1, power))
    for special, reduction, terms in (
        (0, Reduction.sum, g.sign(sizes)),
        (math.inf, Reduction.max, sizes),
        (-math.inf, Reduction.min, sizes),
    ):
        norms = g.apply(
            "select", g.apply("eq", power, special), g.reduce(reduction, terms, last), norms
        )
    return norms
