"""The special functions, and the elementwise ops that work on a number's bits or divisors."""

from __future__ import annotations

import functools
import math

import torch

from crossfuse._native import DType, Value
from crossfuse.pytorch.tensors import FLOATS
from crossfuse.pytorch.torch_internals import disable_current_modes
from crossfuse.pytorch.translate.context import Context, Operand, Size, translates
from crossfuse.pytorch.translate.values import Tensor


def _special(function: str, cx: Context, x: Tensor) -> Value:
    return cx.g.special(function, cx.operand(x, cx.dtype))


for _function, _names in {
    **{name: name for name in ("erfinv", "digamma")},
    **{name: f"special_{name}" for name in "erfcx ndtri log_ndtr i0e i1e airy_ai".split()},
    **{name: f"special_bessel_{name}" for name in ("j0", "j1", "y0", "y1")},
    **{name: f"special_modified_bessel_{name}" for name in ("k0", "k1")},
    **{f"{name}e": f"special_scaled_modified_bessel_{name}" for name in ("k0", "k1")},
    "i0": "i0 special_modified_bessel_i0",
    "i1": "special_i1 special_modified_bessel_i1",
    "spherical_j0": "special_spherical_bessel_j0",
}.items():
    translates(_names)(functools.partial(_special, _function))


def _for_zeta(cx: Context, x: Operand) -> Value:
    """The CPU sums this series in float64. Below zero its terms cancel."""
    value = cx.operand(x, cx.dtype)
    return cx.g.cast(value, DType.f64) if cx.cpu_rounding else value


@translates("polygamma")
def polygamma(cx: Context, order: Size, x: Tensor) -> Value:
    n = cx.constant(order)
    return cx.g.polygamma(n, _for_zeta(cx, x) if n > 1 else cx.operand(x, cx.dtype))


@translates("special_zeta special_zeta.self_scalar special_zeta.other_scalar")
def zeta(cx: Context, s: Operand, q: Operand) -> Value:
    return cx.g.zeta(_for_zeta(cx, s), _for_zeta(cx, q))


@translates("nextafter")
def next_after(cx: Context, x: Tensor, goal: Tensor) -> Value:
    return cx.g.next_after(cx.operand(x, cx.dtype), cx.operand(goal, cx.dtype))


@translates("gcd")
def gcd(cx: Context, a: Tensor, b: Tensor) -> Value:
    return cx.g.gcd(cx.operand(a, cx.dtype), cx.operand(b, cx.dtype))


@translates("lcm")
def lcm(cx: Context, a: Tensor, b: Tensor) -> Value:
    """Eager multiplies narrow integers as C does, in 32 bits."""
    g, dtype = cx.g, DType.i64 if cx.dtype == DType.i64 else DType.i32
    divisor = g.cast(gcd(cx, a, b), dtype)
    left, right = (g.cast(cx.operand(x, cx.dtype), dtype) for x in (a, b))
    share = g.apply("div", left, g.apply("select", g.apply("eq", divisor, 0), 1, divisor))
    return g.apply("abs", g.apply("mul", share, right))


@functools.cache
def _turns_negative_zero() -> bool:
    """PyTorch's releases differ."""
    with disable_current_modes():
        return bool(torch.tensor(-0.0, device="cpu").angle())


@translates("angle")
def angle(cx: Context, x: Tensor) -> Value:
    g, value = cx.g, cx.cast(x, cx.dtype)
    is_left = g.signbit(value) if _turns_negative_zero() else g.apply("lt", value, 0)
    turn = g.apply("select", is_left, cx.cast(math.pi, cx.dtype), 0)
    return g.apply("select", g.isnan(value), value, turn) if x.dtype in FLOATS else turn


@translates("frexp.Tensor")
def frexp(cx: Context, x: Tensor) -> tuple[Value, Value]:
    g, value = cx.g, cx.g.widen(x.value)
    integer, digits, bias = (DType.i64, 52, 1023) if x.dtype == DType.f64 else (DType.i32, 23, 127)
    size = g.apply("abs", value)
    is_subnormal = g.apply("lt", size, 2.0 ** (1 - bias))
    normal = g.apply("select", is_subnormal, g.apply("mul", size, 2.0**64), size)
    bits = g.bitcast(normal, integer)
    offset = g.apply("select", is_subnormal, g.full([], bias + 63, integer), bias - 1)
    exponent = g.apply("sub", g.apply("shr", bits, digits), offset)
    bits = g.apply("or", g.apply("and", bits, 2**digits - 1), (bias - 1) << digits)
    mantissa = g.apply("copysign", g.bitcast(bits, g.dtype(value)), value)
    splits = g.apply("and", g.apply("lt", 0, size), g.apply("lt", size, math.inf))
    return g.apply("select", splits, mantissa, value), g.apply("select", splits, exponent, 0)
