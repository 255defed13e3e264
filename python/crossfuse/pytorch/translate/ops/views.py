"""Views, and the copies that only rearrange elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from crossfuse._native import DType, Expr, Value
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.operators import overloads
from crossfuse.pytorch.tensors import dim_order, hint, is_dense
from crossfuse.pytorch.translate.context import Context, Scalar, Size, shares_memory, translates
from crossfuse.pytorch.translate.values import Number, Tensor


@translates(
    """view _unsafe_view _reshape_alias alias detach lift_fresh unsqueeze squeeze squeeze.dim
    squeeze.dims prims.view_of prims.squeeze prims.collapse_view prims.split_dim""",
    view=True,
)
def reshape(cx: Context, x: Tensor, *_: Any) -> Value:
    return x.value


@translates("expand", view=True)
def expand(cx: Context, x: Tensor, *_: Any, **__: Any) -> Value:
    return cx.operand(x, x.dtype)


@translates("prims.broadcast_in_dim", view=True)
def broadcast_in_dim(cx: Context, x: Tensor, _: Any, dims: Sequence[int]) -> Value:
    return cx.g.broadcast(x.value, cx.shape, list(dims))


@translates("permute prims.transpose", view=True)
def permute(cx: Context, x: Tensor, dims: Sequence[Size]) -> Value:
    return cx.g.permute(x.value, [cx.dim(x, dim) for dim in dims])


@translates("transpose.int t", view=True)
def transpose(cx: Context, x: Tensor, first: Size = 0, second: Size = -1) -> Value:
    a, b = cx.dim(x, first), cx.dim(x, second)
    return cx.g.permute(x.value, [{a: b, b: a}.get(dim, dim) for dim in range(x.rank)])


def _from_front(position: Expr, size: Expr) -> Expr:
    """Adds the size to a negative position."""
    if position.lowest >= 0:
        return position
    return position + (size if position.highest < 0 else size * (-position).max(0).min(1))


def _slice_start(cx: Context, start: Size | None, size: Expr, length: Expr) -> Expr:
    first = _from_front(cx.size(start or 0), size).max(0)
    return first if length.lowest > 0 else first.min(size)


@translates("slice.Tensor", view=True)
def slice_of(
    cx: Context,
    x: Tensor,
    dim: Size = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Value:
    axis = cx.dim(x, dim)
    length = cx.shape[axis]
    first = _slice_start(cx, start, cx.g.shape(x.value)[axis], length)
    return cx.g.narrow(x.value, axis, first, length, cx.constant(step))


@translates("select.int", view=True)
def select(cx: Context, x: Tensor, dim: Size, index: Size) -> Value | Tensor:
    g, axis = cx.g, cx.dim(x, dim)
    size = g.shape(x.value)[axis]
    if not isinstance(index, Number) or index.size is not None or memory_shows(cx.node):
        return g.narrow(x.value, axis, _from_front(cx.size(index), size), 1, 1)
    # The position depends on data, so the result is a copy. Nothing can tell.
    given = cx.cast(index, DType.i64)
    position = g.apply(
        "select", g.apply("lt", given, 0), g.apply("add", given, g.size(size)), given
    )
    return Tensor(g.gather(x.value, [position], [axis]), cx.results[0])


@translates("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes", view=True)
def split(cx: Context, x: Tensor, _: Any, dim: Size = 0) -> list[Value]:
    axis, start, parts = cx.dim(x, dim), Expr(0), []
    for meta in cx.results:
        length = cx.size(meta.shape[axis])
        parts.append(cx.g.narrow(x.value, axis, start, length, 1))
        start += length
    return parts


@translates("unbind.int", view=True)
def unbind(cx: Context, x: Tensor, dim: Size = 0) -> list[Value]:
    return [cx.g.narrow(x.value, cx.dim(x, dim), i, 1, 1) for i in range(len(cx.results))]


def _diagonal_positions(
    cx: Context, x: Tensor, length: Expr, offset: Size = 0, first: Size = 0, second: Size = 1
) -> tuple[list[Value], list[int]]:
    shift = cx.size(offset)
    starts = {cx.dim(x, first): (-shift).max(0), cx.dim(x, second): shift.max(0)}
    dims = sorted(starts)
    return [_positions(cx, [length], [Expr(1)], starts[dim]) for dim in dims], dims


@translates("diagonal", view=True)
def diagonal(cx: Context, x: Tensor, *which: Size) -> Value:
    picked = cx.g.gather(x.value, *_diagonal_positions(cx, x, cx.shape[-1], *which))
    return cx.g.permute(picked, [*range(1, x.rank - 1), 0])


@translates("diagonal_scatter")
def diagonal_scatter(cx: Context, x: Tensor, part: Tensor, *which: Size) -> Value:
    positions, dims = _diagonal_positions(cx, x, cx.g.shape(part.value)[-1], *which)
    updates = cx.g.permute(cx.cast(part, x.dtype), [part.rank - 1, *range(part.rank - 1)])
    return cx.g.scatter(x.value, updates, positions, dims, None)


@translates("unfold", view=True)
def unfold(cx: Context, x: Tensor, dim: Size, size: Size, step: Size) -> Value:
    axis = cx.dim(x, dim)
    if cx.constant(size) == 0:
        return cx.g.full([], 0, x.dtype)
    count = cx.shape[axis] if x.rank else 1
    return cx.g.windows(cx.at_least_1d(x), axis, count, cx.constant(size), cx.constant(step), 1)


_ADDRESSING = overloads(
    "as_strided as_strided_copy as_strided_scatter prims.as_strided prims.as_strided_scatter"
)


def memory_shows(node: torch.fx.Node) -> bool:
    """Whether the node, or a view of it, is returned or addressed by position in its storage."""
    return any(
        user.op == "output"
        or user.target in _ADDRESSING
        or (shares_memory(user.target) and memory_shows(user))
        for user in node.users
    )


@translates("view.dtype")
def view_as_type(cx: Context, x: Tensor, _: Any) -> Value:
    if memory_shows(cx.node):
        raise Untranslatable("memory is shared between two types")
    return x.value if x.dtype == cx.dtype else cx.g.bitcast(x.value, cx.dtype)


def _memory_order(x: Tensor) -> list[int]:
    """Its dims from the outermost, if its elements fill their memory without gaps."""
    order = dim_order(x.meta)
    if not is_dense(x.meta, order):
        raise Untranslatable("the memory that it addresses has gaps")
    return order


def _window_start(
    cx: Context, x: Tensor, sizes: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Expr:
    """How far into x's root a strided window starts. The root's elements must cover it."""
    builder, root = cx.builder, x.root
    _memory_order(root)

    def traced(size: Any) -> int:
        value = hint(size.node.meta["val"] if isinstance(size, Number) else size)
        if value is None:
            raise Untranslatable("a size depends on data")
        return value

    first = traced(x.meta.storage_offset() if offset is None else offset)
    first -= traced(root.meta.storage_offset())
    last = first + sum((traced(n) - 1) * traced(s) for n, s in zip(sizes, strides, strict=True))
    if 0 in map(traced, sizes) or first < 0 or last >= math.prod(map(traced, root.meta.shape)):
        raise Untranslatable("it addresses memory outside the tensor")

    if offset is None:
        start = builder.buffers.offset_in_root(x)
    else:
        start = cx.size(offset) - builder.storage_offset(root)
    reach = sum((cx.size(n) - 1) * cx.size(s) for n, s in zip(sizes, strides, strict=True))
    count = math.prod(cx.g.shape(root.value), start=Expr(1))
    for margin in (start, count - 1 - start - reach):
        cx.g.require(margin, "as_strided: the view leaves the tensor that it was traced within")
    return start


@translates("as_strided")
def as_strided(
    cx: Context,
    x: Tensor,
    sizes: Sequence[Size],
    strides: Sequence[Size],
    offset: Size | None = None,
) -> Tensor:
    if x.by_value:
        raise Untranslatable("the tensor is on the CPU")
    if Expr(0) in cx.shape:
        return Tensor(cx.g.full(cx.shape, 0, x.dtype), cx.results[0])
    start = _window_start(cx, x, sizes, strides, offset)
    meta = cx.results[0]
    if start.constant is not None and not x.awaits_update and is_dense(meta, range(len(sizes))):
        # A run of the root's elements, as decompositions take, needs no memory.
        run = cx.g.narrow(_flat(cx, x.root), 0, start, math.prod(cx.shape, start=Expr(1)), 1)
        return Tensor(cx.g.reshape(run, cx.shape), meta, base=x.root)
    steps = [cx.size(stride) for stride in strides]
    buffer = cx.builder.buffers.alias(x.root, cx.shape, steps, start)
    value = buffer
    if x.awaits_update:
        if x.meta is not x.root.meta:
            raise Untranslatable("it views a view of a mutated input")
        positions = _positions(cx, cx.shape, steps, start)
        value = cx.g.gather(_flat(cx, x), [positions], [0])
    # It is the root of its own views, whose traced offsets are right only relative to its own.
    return Tensor(value, meta, buffer=buffer, awaits_update=x.awaits_update)


def _flat(cx: Context, x: Tensor) -> Value:
    count = math.prod(cx.g.shape(x.value), start=Expr(1))
    return cx.g.reshape(cx.g.permute(x.value, _memory_order(x)), [count])


def _positions(cx: Context, shape: list[Expr], strides: list[Expr], start: Expr) -> Value:
    g = cx.g
    terms = [g.apply("mul", g.iota(shape, d), g.size(stride)) for d, stride in enumerate(strides)]
    return functools.reduce(functools.partial(g.apply, "add"), terms, g.size(start))


@translates("as_strided_scatter")
def as_strided_scatter(
    cx: Context,
    x: Tensor,
    source: Tensor,
    sizes: Sequence[Size],
    strides: Sequence[Size],
    offset: Size | None = None,
) -> Value:
    if x.base is not None or x.by_value:
        raise Untranslatable("it writes through a view")
    g = cx.g
    start = _window_start(cx, x, sizes, strides, offset)
    if offset is not None:
        # Later views of the result count from where x was traced to start.
        moved = cx.builder.storage_offset(x) - cx.size(x.meta.storage_offset())
        for margin in (moved, -moved):
            g.require(margin, "as_strided_scatter: the input's storage offset has changed")
    positions = _positions(cx, g.shape(source.value), [cx.size(s) for s in strides], start)
    written = g.scatter(_flat(cx, x), cx.cast(source, x.dtype), [positions], [0], None)
    order, shape = _memory_order(x), g.shape(x.value)
    unflattened = g.reshape(written, [shape[dim] for dim in order])
    return g.permute(unflattened, [order.index(dim) for dim in range(x.rank)])


def _replace(cx: Context, x: Tensor, part: Value, dim: int, start: Expr, step: int) -> Value:
    g = cx.g
    if cx.node not in cx.builder.python.written_back or g.shape(part) == g.shape(x.value):
        return g.replace_slice(x.value, part, dim, start, step)
    # As a scatter, the update of an input touches only the elements that change.
    positions = _positions(cx, [g.shape(part)[dim]], [Expr(step)], start)
    updates = g.permute(part, [dim, *(d for d in range(x.rank) if d != dim)])
    return g.scatter(x.value, updates, [positions], [dim], None)


@translates("slice_scatter")
def slice_scatter(
    cx: Context,
    x: Tensor,
    part: Tensor,
    dim: Size = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Value:
    axis = cx.dim(x, dim)
    first = _slice_start(cx, start, cx.shape[axis], cx.g.shape(part.value)[axis])
    return _replace(cx, x, cx.cast(part, x.dtype), axis, first, cx.constant(step))


@translates("select_scatter")
def select_scatter(cx: Context, x: Tensor, part: Tensor, dim: Size, index: Size) -> Value:
    axis, shape = cx.dim(x, dim), cx.shape
    layer = cx.g.reshape(cx.cast(part, x.dtype), [*shape[:axis], 1, *shape[axis + 1 :]])
    return _replace(cx, x, layer, axis, _from_front(cx.size(index), shape[axis]), 1)


@translates("cat")
def cat(cx: Context, parts: Sequence[Tensor], dim: Size = 0) -> Value:
    # An empty tensor of rank 1 may stand beside tensors of any shape.
    filled = [x for x in parts if Expr(0) not in cx.g.shape(x.value)]
    if not filled:
        return cx.g.full([], 0, cx.dtype)
    values = [cx.cast(x, cx.dtype) for x in filled]
    return cx.g.cat(values, cx.dim(filled[0], dim)) if len(values) > 1 else values[0]


@translates("constant_pad_nd")
def pad(cx: Context, x: Tensor, amounts: Sequence[Size], fill: Scalar = 0) -> Value:
    sizes = [cx.size(amount) for amount in amounts] + [Expr(0)] * (2 * x.rank - len(amounts))
    return cx.g.pad(x.value, cx.fill(fill, x.dtype), sizes[0::2][::-1], sizes[1::2][::-1])


@translates("flip prims.rev")
def flip(cx: Context, x: Tensor, dims: Sequence[Size]) -> Value:
    return cx.g.flip(cx.at_least_1d(x), [cx.dim(x, dim) for dim in dims])


@translates("repeat")
def repeat(cx: Context, x: Tensor, counts: Sequence[Size]) -> Value:
    sizes = [Expr(1)] * (len(counts) - x.rank) + cx.g.shape(x.value)
    tiled = [n for count, size in zip(counts, sizes, strict=True) for n in (cx.size(count), size)]
    return cx.g.broadcast(x.value, tiled, list(range(1, len(tiled), 2))[len(counts) - x.rank :])


@translates("roll")
def roll(cx: Context, x: Tensor, shifts: Sequence[Size], dims: Sequence[Size] = ()) -> Value:
    g, value = cx.g, cx.at_least_1d(x)
    if not dims:
        value = g.reshape(value, [math.prod(cx.shape, start=Expr(1))])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis = cx.dim(x, dim)
        size = g.shape(value)[axis]
        tail = cx.size(shift) % size.max(1)
        if tail != 0:
            end = g.narrow(value, axis, size - tail, tail, 1)
            value = g.cat([end, g.narrow(value, axis, 0, size - tail, 1)], axis)
    return value


def _triangle(cx: Context, x: Tensor, offset: Size, lower: bool) -> Value:
    g, matrix = cx.g, cx.shape[-2:]
    distance = g.apply("sub", g.iota(matrix, 1), g.iota(matrix, 0))
    limit = cx.cast(offset, DType.i64)
    kept = g.apply("le", distance, limit) if lower else g.apply("le", limit, distance)
    return g.apply("select", kept, x.value, 0)


translates("tril")(lambda cx, x, offset=0: _triangle(cx, x, offset, lower=True))
translates("triu")(lambda cx, x, offset=0: _triangle(cx, x, offset, lower=False))
