"""Reads and writes at positions that come from data."""

from __future__ import annotations

from collections.abc import Sequence

from crossfuse._native import DType, Reduction, Value
from crossfuse.errors import InvalidArgumentError, UnsupportedError
from crossfuse.nvfuser.builder import Builder, Operand, Term, op, product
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
    """Of the options, only max_norm bears on a forward pass."""
    if max_norm is not None:
        raise UnsupportedError("max_norm is not supported")
    return Term(b.g.gather(b.tensor(weight), [_positions(b, input)], [0]))
