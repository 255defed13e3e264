"""Arithmetic on complex tensors, each of which is a pair of real ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from crossfuse._native import DType, Graph, Value
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.operators import overloads
from crossfuse.pytorch.tensors import CARRIERS, DTYPES
from crossfuse.pytorch.translate.context import Context, Operand
from crossfuse.pytorch.translate.ops import products
from crossfuse.pytorch.translate.values import Carried, Number, Tensor

Pair = tuple[Value, Value]
Complex = Carried | Operand | complex
# Each takes a Context whose results are real, and returns a Value, or a Pair for a complex result.
ARITHMETIC: dict[Any, Callable[..., Value | Pair]] = {}


def _computes(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        ARITHMETIC.update(dict.fromkeys(overloads(names), function))
        return function

    return register


def _pair(cx: Context, z: Complex, dtype: DType | None = None) -> Pair:
    """As in eager, a real operand gets an imaginary part of zero."""
    real: Operand
    imag: Operand
    if isinstance(z, Carried):
        if len(z.parts) != 2:
            raise Untranslatable(z.reason)
        real, imag = z.parts
    else:
        real, imag = (z.real, z.imag) if isinstance(z, complex) else (z, 0.0)
    return cx.operand(real, dtype or cx.dtype), cx.operand(imag, dtype or cx.dtype)


def _apply(op: str, cx: Context, *operands: Complex) -> Pair:
    return cx.g.apply_complex(op, [_pair(cx, z) for z in operands])


for _name in """neg sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin
    acos atan asinh acosh atanh""".split():
    _computes(_name)(functools.partial(_apply, _name))
_computes("mul.Tensor mul.Scalar")(functools.partial(_apply, "mul"))
_computes("div.Tensor div.Scalar true_divide.Tensor")(functools.partial(_apply, "div"))
_computes("pow.Tensor_Tensor")(functools.partial(_apply, "pow"))
_computes("reciprocal")(lambda cx, z: _apply("div", cx, 1.0, z))


def _sum(op: str, cx: Context, a: Complex, b: Complex, alpha: Complex = 1) -> Pair:
    scaled = _pair(cx, b) if alpha == 1 else _apply("mul", cx, alpha, b)
    return cx.g.apply_complex(op, [_pair(cx, a), scaled])


_computes("add.Tensor add.Scalar")(functools.partial(_sum, "add"))
_computes("sub.Tensor sub.Scalar")(functools.partial(_sum, "sub"))
_computes("rsub.Tensor rsub.Scalar")(lambda cx, a, b, alpha=1: _sum("sub", cx, b, a, alpha))


@_computes("pow.Tensor_Scalar")
def power(cx: Context, z: Complex, exponent: Complex) -> Pair:
    if isinstance(exponent, Number):
        raise Untranslatable("the exponent changes between calls, and eager's method with it")
    g, base, one = cx.g, _pair(cx, z), _pair(cx, 1.0)
    if exponent in (0.5, -0.5):
        return g.apply_complex("sqrt" if exponent == 0.5 else "rsqrt", [base])
    if not isinstance(exponent, int | float) or exponent not in range(-2, 4):
        return _apply("pow", cx, z, exponent)
    product = base if exponent else one
    for _ in range(1, abs(int(exponent))):
        product = g.apply_complex("mul", [product, base])
    return g.apply_complex("div", [one, product]) if exponent < 0 else product


@_computes("pow.Scalar")
def power_of_number(cx: Context, base: Complex, z: Complex) -> Pair:
    return _pair(cx, 1.0) if base == 1 else _apply("pow", cx, base, z)


@_computes("_conj _conj_physical conj_physical")
def conjugate(cx: Context, z: Carried) -> Pair:
    real, imag = _pair(cx, z)
    return real, cx.g.apply("neg", imag)


@_computes("complex")
def from_parts(cx: Context, real: Tensor, imag: Tensor) -> Pair:
    return cx.operand(real, cx.dtype), cx.operand(imag, cx.dtype)


@_computes("polar")
def polar(cx: Context, size: Tensor, angle: Tensor) -> Pair:
    g, (radius, turn) = cx.g, from_parts(cx, size, angle)
    return g.apply("mul", radius, g.apply("cos", turn)), g.apply(
        "mul", radius, g.apply("sin", turn)
    )


_computes("abs")(lambda cx, z: cx.g.apply("hypot", *_pair(cx, z)))
_computes("angle")(lambda cx, z: cx.g.apply("atan2", *_pair(cx, z)[::-1]))


@_computes("sgn")
def direction(cx: Context, z: Carried) -> Pair:
    g, (real, imag) = cx.g, _pair(cx, z)
    size = g.apply("hypot", real, imag)
    size = g.apply("select", g.apply("eq", size, 0), 1, size)
    return g.apply("div", real, size), g.apply("div", imag, size)


@_computes("sigmoid")
def sigmoid(cx: Context, z: Carried) -> Pair:
    g, one = cx.g, _pair(cx, 1.0)
    bottom = g.apply_complex("add", [one, g.apply_complex("exp", [_apply("neg", cx, z)])])
    return g.apply_complex("div", [one, bottom])


def _either(test: Callable[[Graph, Value], Value], cx: Context, z: Carried) -> Value:
    return cx.g.apply("or", *(test(cx.g, x) for x in _pair(cx, z, z.carrier.dtype)))


_computes("isnan")(functools.partial(_either, Graph.isnan))
_computes("isinf")(functools.partial(_either, Graph.isinf))


@_computes("ne.Tensor ne.Scalar")
def differ(cx: Context, a: Complex, b: Complex) -> Value:
    examples = (x.kind(1) if isinstance(x, Number) else getattr(x, "meta", x) for x in (a, b))
    if not (common := torch.result_type(*examples)).is_complex:
        raise Untranslatable(f"Crossfuse does not compare {common}")
    left, right = (_pair(cx, z, DTYPES[CARRIERS[common]]) for z in (a, b))
    return cx.g.apply("or", *(cx.g.apply("ne", x, y) for x, y in zip(left, right, strict=True)))


_computes("eq.Tensor eq.Scalar")(lambda cx, a, b: cx.g.apply("not", differ(cx, a, b)))


@_computes("mm bmm mv dot")
def product(cx: Context, a: Carried, b: Carried) -> Pair:
    if not cx.builder.exported or len(a.parts) != 2:
        raise Untranslatable("the library multiplies complex matrices")
    rr, ri, ir, ii = (products.product(cx, x, y) for x in a.parts for y in b.parts)
    return cx.g.apply("sub", rr, ii), cx.g.apply("add", ri, ir)
