"""Ops that move elements, and those that ask for sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from crossfuse._native import DType, Expr, Value
from crossfuse.errors import InvalidArgumentError
from crossfuse.nvfuser.builder import Builder, Operand, Size, Term, op, product

Vector = Sequence[Size]
_BITS = {DType.f16: DType.i16, DType.bf16: DType.i16, DType.f32: DType.i32, DType.f64: DType.i64}


def _expect_length(what: str, items: Sequence[object], length: int) -> None:
    if len(items) != length:
        raise InvalidArgumentError(f"{what} has {len(items)} items where {length} are needed")


@op("shape tensor_sizes")
def shape_of(b: Builder, arg: Term) -> list[Term]:
    return [Term(b.g.size(size), is_tensor=False, size=size) for size in b.shape(arg)]


@op("size")
def size_of(b: Builder, arg: Term, dim: int) -> Term:
    return shape_of(b, arg)[b.dim(dim, len(b.shape(arg)))]


@op("at")
def at(b: Builder, arg: Vector, index: int) -> Term:
    return b.term(arg[b.dim(index, len(arg))])


@op("broadcast")
def broadcast(b: Builder, arg: Term, is_broadcast_dim: Sequence[bool]) -> Term:
    dims = [d for d, is_new in enumerate(is_broadcast_dim) if not is_new]
    return broadcast_in_dim(b, arg, [-1] * len(is_broadcast_dim), dims)


@op("broadcast_in_dim", output_shape="shape")
def broadcast_in_dim(b: Builder, arg: Term, shape: Vector, broadcast_dims: Sequence[int]) -> Term:
    """An extent of -1 is the operand's own, or 1 for a new dim."""
    _expect_length("the list of kept dims", broadcast_dims, len(b.shape(arg)))
    dims = sorted(b.dims(broadcast_dims, len(shape)))
    own = dict(zip(dims, b.shape(arg), strict=True))
    sizes = [own.get(d, Expr(1)) if size == -1 else size for d, size in enumerate(b.sizes(shape))]
    return Term(b.g.broadcast(arg.value, sizes, dims))


@op("expand")
def expand(b: Builder, arg: Term, shape: Vector) -> Term:
    _expect_length("the shape", shape, len(b.shape(arg)))
    return broadcast_in_dim(b, arg, shape, range(len(shape)))


@op("reshape view")
def reshape(
    b: Builder, arg: Term, original_shape: Vector | None = None, new_shape: Vector | None = None
) -> Term:
    """Early scripts give both shapes, and later ones only the new."""
    wanted = original_shape if new_shape is None else new_shape
    if wanted is None:
        raise InvalidArgumentError("new_shape is missing")
    sizes = b.sizes(wanted)
    if sizes.count(Expr(-1)) == 1:
        others = product(size for size in sizes if size != -1)
        b.g.require(others - 1, "an extent of -1 is ambiguous beside one of 0")
        sizes[sizes.index(Expr(-1))] = product(b.shape(arg)) // others.max(1)
    return Term(b.g.reshape(b.tensor(arg), sizes))


@op("permute")
def permute(b: Builder, arg: Term, dims: Sequence[int]) -> Term:
    order = b.dims(dims, len(b.shape(arg)))
    return Term(b.g.permute(arg.value, order), permutes=(arg.value, order))


@op("squeeze")
def squeeze(
    b: Builder,
    arg: Term,
    *lists: Sequence[int] | bool,
    dims: Sequence[int] | None = None,
    original_shape: Vector | None = None,
    squeeze_expanded: bool = False,
) -> Term:
    """Early scripts give the operand's shape before the dims."""
    squeeze_expanded = squeeze_expanded or any(x is True for x in lists)
    if dims is None:
        dims = next((x for x in reversed(lists) if not isinstance(x, bool)), None)
    if dims is None:
        raise InvalidArgumentError("dims is missing")
    shape, value = b.shape(arg), arg.value
    dropped = b.dims(dims, len(shape))
    for d in dropped:
        if not squeeze_expanded:
            b.g.require(1 - shape[d], f"dim {d} has more than one element")
        value = b.g.narrow(value, d, 0, 1, 1)
    return Term(b.g.reshape(value, [size for d, size in enumerate(shape) if d not in dropped]))


def _within(position: Expr, extent: Expr) -> Expr:
    if position.lowest < 0:
        position = (position + extent * (-position).min(1).max(0)).max(0)
    return position.min(extent)


@op("slice")
def slice_of(
    b: Builder,
    arg: Term,
    start_indices: Vector,
    end_indices: Vector,
    strides: Vector | None = None,
    manual_normalization: bool = False,
) -> Term:
    shape, value = b.shape(arg), arg.value
    steps = b.sizes([1] * len(shape) if strides is None else strides)
    for name, items in (("start_indices", start_indices), ("end_indices", end_indices)):
        _expect_length(name, items, len(shape))
    _expect_length("strides", steps, len(shape))
    for d, extent in enumerate(shape):
        step = steps[d].constant
        if step is None or step < 1:
            raise InvalidArgumentError("each stride must be a positive constant")
        start, end = b.size(start_indices[d]), b.size(end_indices[d])
        start, end = _within(start, extent), _within(end, extent)
        value = b.g.narrow(value, d, start, ((end - start).max(0) + step - 1) // step, step)
    return Term(value)


@op("pad")
def pad(b: Builder, arg: Term, pad_widths: Vector, value: Operand | None = None) -> Term:
    """The widths are pairs that start at the last dim."""
    rank, widths = len(b.shape(arg)), b.sizes(pad_widths)
    if len(widths) % 2 or len(widths) > 2 * rank:
        raise InvalidArgumentError(f"{len(widths)} widths are not pairs for a rank of {rank}")
    widths += [Expr(0)] * (2 * rank - len(widths))
    fill = b.cast(0 if value is None else value, b.dtype(arg))
    return Term(b.g.pad(arg.value, fill, widths[0::2][::-1], widths[1::2][::-1]))


@op("cat")
def cat(b: Builder, tensors: Sequence[Term], dim: int = 0, manual_padding: bool = False) -> Term:
    if not tensors:
        raise InvalidArgumentError("there is no tensor")
    parts = [b.tensor(x) for x in tensors]
    if not manual_padding:
        return Term(b.g.cat(parts, b.dim(dim, len(b.shape(tensors[0])))))

    # Zeros pad each part to the whole. Merging bits keeps a -0.0 that a sum would lose.
    def recast(x: Value, dtype: DType) -> Value:
        return x if b.g.dtype(x) == dtype else b.g.bitcast(x, dtype)

    dtype = b.dtype(tensors[0])
    bits = (recast(x, _BITS.get(dtype, dtype)) for x in parts)
    return Term(recast(functools.reduce(functools.partial(b.g.apply, "or"), bits), dtype))


@op("stride_order")
def with_stride_order(b: Builder, arg: Term, stride_order: Sequence[int]) -> Term:
    """Each dim's entry is its place in memory, with 0 innermost."""
    rank = len(b.shape(arg))
    if stride_order:
        _expect_length("stride_order", stride_order, rank)
    return Term(arg.value, stride_order=b.dims(stride_order, rank))
