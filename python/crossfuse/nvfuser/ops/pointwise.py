"""Elementwise ops, on tensors and on scalars.

Unlike PyTorch's, nvFuser's arithmetic on f16 and bf16 gives f32: scripts round with casts.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from crossfuse._native import DType, Graph, Value
from crossfuse.errors import InvalidArgumentError
from crossfuse.nvfuser.builder import OPS, Builder, Operand, Term, op
from crossfuse.nvfuser.dtypes import DataType, is_integer, native
from crossfuse.nvfuser.scalars import result
from crossfuse.pytorch.tensors import FLOATS, TORCH_DTYPES, widened

Compute = Callable[..., Value]
Promotion = Callable[[DType], DType]


def _kept(dtype: DType) -> DType:
    return dtype


def _floating(dtype: DType) -> DType:
    return widened(dtype) if dtype in FLOATS else DType.f32


def _logical(_: DType) -> DType:
    return DType.bool


def _define(name: str, promotion: Promotion, compute: Compute) -> None:
    def translate(b: Builder, *operands: Operand) -> Term:
        if not operands:
            raise InvalidArgumentError("it has no operand")
        dtype = promotion(b.common_dtype(*operands))
        return result(b, name, compute(b.g, *(b.cast(x, dtype) for x in operands)), *operands)

    op(name)(translate)


def _primitive(name: str, on_bools: str | None = None) -> Compute:
    return lambda g, x, *others: g.apply(
        on_bools if on_bools and g.dtype(x) == DType.bool else name, x, *others
    )


def _rounding(name: str) -> Compute:
    return lambda g, x: g.apply(name, x) if g.dtype(x) in FLOATS else x


def _is_infinity(infinity: float) -> Compute:
    return lambda g, x: g.apply("and", g.isinf(x), g.apply("eq", g.cast(x, DType.f32), infinity))


def _logical_right_shift(g: Graph, x: Value, count: Value) -> Value:
    width = 8 * TORCH_DTYPES[g.dtype(x)].itemsize
    copies_of_sign = g.apply("shl", -1, g.apply("sub", width, count))
    return g.apply("and", g.apply("shr", x, count), g.apply("not", copies_of_sign))


_TABLE: dict[Promotion, dict[str, Compute]] = {
    _kept: {
        **{name: _rounding(name) for name in ("ceil", "floor", "round", "trunc")},
        **{f"bitwise_{name}": _primitive(name) for name in ("and", "or", "xor", "not")},
        "bitwise_left_shift": _primitive("shl"),
        "bitwise_right_shift": _primitive("shr"),
        "logical_right_shift": _logical_right_shift,
        "abs": lambda g, x: x if g.dtype(x) == DType.bool else g.apply("abs", x),
        "frac": lambda g, x: g.apply("sub", x, _rounding("trunc")(g, x)),
        "gcd": Graph.gcd,
        "relu": Graph.relu,
        "silu": Graph.silu,
        "sign": Graph.sign,
        "signbit": Graph.signbit,
        "isnan": Graph.isnan,
        "isinf": Graph.isinf,
        "isfinite": lambda g, x: g.apply("not", g.apply("or", g.isnan(x), g.isinf(x))),
        "isposinf": _is_infinity(math.inf),
        "isneginf": _is_infinity(-math.inf),
        "isreal": lambda g, x: g.full(g.shape(x), True, DType.bool),
    },
    widened: {
        **{name: _primitive(name) for name in ("sub", "neg", "div", "eq", "ne", "lt", "le")},
        "add": _primitive("add", on_bools="or"),
        "mul": _primitive("mul", on_bools="and"),
        "gt": lambda g, x, y: g.apply("lt", y, x),
        "ge": lambda g, x, y: g.apply("le", y, x),
        "mod": _primitive("rem"),
        "fmod": _primitive("rem"),
        "remainder": Graph.remainder,
        "minimum": _primitive("min"),
        "maximum": _primitive("max"),
        "lerp": Graph.lerp,
        "add_alpha": lambda g, x, y, alpha: g.apply("add", x, g.apply("mul", y, alpha)),
        "sub_alpha": lambda g, x, y, alpha: g.apply("sub", x, g.apply("mul", y, alpha)),
    },
    _floating: {
        **{
            name: _primitive(name)
            for name in """acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp exp2 expm1
                lgamma log log10 log1p log2 rsqrt sin sinh sqrt tan tanh""".split()
        },
        "truediv": _primitive("div"),
        "reciprocal": lambda g, x: g.apply("div", 1, x),
        "sigmoid": Graph.sigmoid,
        "nextafter": Graph.next_after,
        "erfinv": lambda g, x: g.special("erfinv", x),
        "erfcinv": lambda g, x: g.special("erfcinv", x),
    },
    _logical: {f"logical_{name}": _primitive(name) for name in ("and", "or", "not")},
}
for _promotion, _functions in _TABLE.items():
    for _name, _compute in _functions.items():
        _define(_name, _promotion, _compute)


@op("set segment_set real")
def identity(b: Builder, arg: Operand) -> Term:
    return dataclasses.replace(b.term(arg), is_input=False, stride_order=())


@op("cast")
def cast(b: Builder, arg: Operand, dtype: DataType) -> Term:
    return result(b, "cast", b.cast(arg, native(dtype)), arg)


@op("pow")
def power(b: Builder, base: Operand, exponent: Operand) -> Term:
    dtype, constant = widened(b.common_dtype(base, exponent)), b.term(exponent).number
    if constant is not None and constant in (2, 3):
        value = b.g.power(b.cast(base, dtype), float(constant))
    else:
        value = b.g.apply("pow", b.cast(base, dtype), b.cast(exponent, dtype))
    return result(b, "pow", value, base, exponent)


@op("where")
def where(b: Builder, condition: Operand, chosen: Operand, other: Operand) -> Term:
    dtype = b.common_dtype(chosen, other)
    value = b.g.apply(
        "select", b.term(condition).value, b.cast(chosen, dtype), b.cast(other, dtype)
    )
    return result(b, "where", value, condition, chosen, other)


@op("clamp")
def clamp(
    b: Builder, arg: Operand, low: Operand | None = None, high: Operand | None = None
) -> Term:
    dtype = b.dtype(arg)
    # A bound need not fit a narrow integer type.
    wide = DType.i64 if is_integer(dtype) else dtype
    value, bounds = b.cast(arg, wide), []
    for name, bound in (("max", low), ("min", high)):
        if bound is not None:
            value = b.g.apply(name, value, b.cast(bound, wide))
            bounds.append(bound)
    return result(b, "clamp", b.g.cast(value, dtype), arg, *bounds)


@op("threshold")
def threshold(b: Builder, arg: Operand, limit: Operand, fill: Operand) -> Term:
    replaced = OPS["le"](b, arg, limit).value
    value = b.g.apply("select", replaced, b.cast(fill, b.dtype(arg)), b.term(arg).value)
    return result(b, "threshold", value, arg, limit, fill)


@op("addcmul")
def addcmul(b: Builder, x: Operand, y: Operand, z: Operand, scale: Operand) -> Term:
    dtype = widened(b.common_dtype(x, y, z))
    scaled = b.g.apply("mul", b.cast(z, dtype), b.cast(scale, dtype))
    value = b.g.apply("add", b.cast(x, dtype), b.g.apply("mul", b.cast(y, dtype), scaled))
    return result(b, "addcmul", value, x, y, z, scale)


@op("triu", input="arg")
def triu(b: Builder, arg: Term, diagonal: Operand = 0) -> Term:
    shape = b.shape(arg)[-2:]
    if len(shape) < 2:
        raise InvalidArgumentError("it takes a tensor with at least two dims")
    above = b.g.apply("sub", b.g.iota(shape, 1), b.g.iota(shape, 0))
    kept = b.g.apply("le", b.cast(diagonal, DType.i64), above)
    return Term(b.g.apply("select", kept, arg.value, 0))
