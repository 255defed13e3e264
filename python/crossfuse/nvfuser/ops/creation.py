"""Tensors that are made from sizes and scalars."""

from __future__ import annotations

from collections.abc import Sequence

from crossfuse._native import DType, Value
from crossfuse.errors import InvalidArgumentError
from crossfuse.nvfuser.builder import Builder, Operand, Size, Term, op
from crossfuse.nvfuser.dtypes import DataType, native
from crossfuse.pytorch.tensors import widened


@op("full", size="shape", arg="fill_value")
def full(b: Builder, shape: Sequence[Size], fill_value: Operand, dtype: DataType) -> Term:
    return Term(b.g.broadcast_to(b.cast(fill_value, native(dtype)), b.sizes(shape)))


def _stretched(b: Builder, x: Value, origin: Operand, scale: Operand) -> Value:
    dtype = b.g.dtype(x)
    return b.g.apply("add", b.cast(origin, dtype), b.g.apply("mul", x, b.cast(scale, dtype)))


@op("iota")
def iota(
    b: Builder,
    length: Size,
    start: Operand | None = None,
    step: Operand | None = None,
    dtype: DataType = DataType.Int,
) -> Term:
    positions = b.g.cast(b.g.iota([b.size(length)], 0), widened(native(dtype)))
    value = _stretched(b, positions, 0 if start is None else start, 1 if step is None else step)
    return Term(b.g.cast(value, native(dtype)))


def _seed(b: Builder, seed: Operand | None, offset: Operand | None) -> Value:
    if seed is None and offset is None:
        return b.next_seed()
    if seed is None or offset is None:
        raise InvalidArgumentError("rng_seed and rng_offset go together")
    # A plain sum would give one stream to the next seed and to the next offset.
    spread = b.g.apply("mul", b.cast(offset, DType.i64), 0x5851F42D4C957F2D)
    return b.g.apply("xor", b.cast(seed, DType.i64), spread)


@op("uniform", arg1="minval", arg2="maxval")
def uniform(
    b: Builder,
    minval: Operand,
    maxval: Operand,
    shape: Sequence[Size],
    dtype: DataType = DataType.Float,
    *,
    rng_seed: Operand | None = None,
    rng_offset: Operand | None = None,
) -> Term:
    g, kind = b.g, native(dtype)
    draws = g.widen(g.uniform(_seed(b, rng_seed, rng_offset), b.sizes(shape), kind))
    width = g.apply("sub", b.cast(maxval, widened(kind)), b.cast(minval, widened(kind)))
    value = g.cast(_stretched(b, draws, minval, Term(width)), kind)
    # Rounding can reach the end, which the interval leaves out.
    at_end = g.apply("eq", value, b.cast(maxval, kind))
    return Term(g.apply("select", at_end, b.cast(minval, kind), value))


@op("normal", arg1="mean", arg2="std")
def normal(
    b: Builder,
    mean: Operand,
    std: Operand,
    shape: Sequence[Size],
    dtype: DataType = DataType.Float,
    *,
    rng_seed: Operand | None = None,
    rng_offset: Operand | None = None,
) -> Term:
    draws = b.g.normal(_seed(b, rng_seed, rng_offset), b.sizes(shape), widened(native(dtype)))
    return Term(b.g.cast(_stretched(b, draws, mean, std), native(dtype)))


@op("rand_like")
def rand_like(b: Builder, arg: Term) -> Term:
    return Term(b.g.uniform(b.next_seed(), b.shape(arg), b.dtype(arg)))


@op("randn_like")
def randn_like(b: Builder, arg: Term) -> Term:
    return Term(b.g.normal(b.next_seed(), b.shape(arg), b.dtype(arg)))
