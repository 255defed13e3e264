"""Elementwise ops, with eager's promotion and rounding.

Eager casts each operand to the common type, computes f16 and bf16 in f32, and rounds the result.
A few kernels keep a scalar operand in f32, and which ones do differs between the CPU and CUDA.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from crossfuse._native import DType, Expr, Graph, Value
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.tensors import FLOATS, widened
from crossfuse.pytorch.translate.context import Context, Operand, Scalar, translates
from crossfuse.pytorch.translate.values import Number, Tensor


def _is_scalar(x: Operand) -> bool:
    return not isinstance(x, Tensor) or x.by_value


def _rounded(cx: Context, x: Operand) -> Value:
    return cx.g.widen(cx.operand(x, cx.dtype))


def _unrounded(cx: Context, x: Operand) -> Value:
    return cx.operand(x, widened(cx.dtype))


def _term(cx: Context, x: Operand) -> Value:
    """CUDA keeps a scalar in f32, and the CPU rounds it."""
    return _unrounded(cx, x) if _is_scalar(x) and not cx.cpu_rounding else _rounded(cx, x)


def _is_exact_factor(cx: Context, x: Operand) -> bool:
    """Whether, on the right of * or /, it stays in f32. The CPU counts any single element."""
    if isinstance(x, Tensor) and cx.cpu_rounding:
        return all(size == 1 for size in cx.g.shape(x.value))
    return _is_scalar(x)


def _factor(cx: Context, x: Operand) -> Value:
    return _unrounded(cx, x) if _is_exact_factor(cx, x) else _rounded(cx, x)


def _in_result_type(build: Callable[..., Value]) -> Callable[..., Value]:
    return lambda cx, *operands: build(cx.g, *(cx.operand(x, cx.dtype) for x in operands))


def _primitive(op: str) -> Callable[..., Value]:
    return _in_result_type(lambda g, *operands: g.apply(op, *operands))


for _name in """neg sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh
    cosh tanh asinh acosh atanh erf erfc lgamma atan2 hypot""".split():
    translates(_name)(_primitive(_name))
for _op, _names in {
    "max": "maximum",
    "min": "minimum",
    "not": "bitwise_not",
    "copysign": "copysign.Tensor copysign.Scalar",
    "pow": "pow.Tensor_Tensor pow.Scalar",
    "fma": "prims.fma",
}.items():
    translates(_names)(_primitive(_op))
for _op, _name in {
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "shl": "bitwise_left_shift __lshift__",
    "shr": "bitwise_right_shift __rshift__",
}.items():
    for _form in ("Tensor", "Scalar", "Tensor_Scalar", "Scalar_Tensor"):
        translates(" ".join(f"{each}.{_form}" for each in _name.split()))(_primitive(_op))
_COMPOSITES: dict[str, Callable[..., Value]] = {
    "relu": Graph.relu,
    "sigmoid": Graph.sigmoid,
    "silu": Graph.silu,
    "sign sgn": Graph.sign,
}
for _names, _composite in _COMPOSITES.items():
    translates(_names)(_in_result_type(_composite))


def _checking_divisor(cx: Context, divisor: Operand, result: Value) -> Value:
    """On the CPU, eager refuses an integer zero even where nothing reads the result."""
    refuses = cx.dtype not in FLOATS and cx.cpu_rounding and Expr(0) not in cx.shape
    if refuses and isinstance(divisor, Tensor):
        cx.builder.checks.add(
            cx.g.apply("div", 1, cx.cast(divisor, cx.dtype)), unless_computed=result
        )
    return result


def _remainder(build: Callable[..., Value]) -> Callable[..., Value]:
    return lambda cx, a, b: _checking_divisor(cx, b, build(cx, a, b))


translates("fmod.Tensor fmod.Scalar")(_remainder(_primitive("rem")))
translates("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(
    _remainder(_in_result_type(Graph.remainder))
)


def _rounding(op: str) -> Callable[..., Value]:
    return lambda cx, x: cx.g.apply(op, x.value) if x.dtype in FLOATS else x.value


for _name in ("floor", "ceil", "trunc", "round"):
    translates(_name)(_rounding(_name))


@translates("round.decimals")
def round_to_decimals(cx: Context, x: Tensor, *, decimals: int) -> Value:
    if x.dtype not in FLOATS or abs(decimals) > 30:
        raise Untranslatable("the scale does not fit the tensor's type")
    there, back = ("mul", "div") if decimals >= 0 else ("div", "mul")
    g, scale = cx.g, 10.0 ** abs(decimals)
    value = _rounded(cx, x) if cx.cpu_rounding else x.value
    return g.apply(back, g.apply("round", g.apply(there, value, scale)), scale)


def _comparison(op: str, swap: bool) -> Callable[..., Value]:
    def compare(cx: Context, a: Operand, b: Operand) -> Value:
        dtype = cx.common_dtype(a, b)
        left, right = cx.operand(a, dtype), cx.operand(b, dtype)
        return cx.g.apply(op, right, left) if swap else cx.g.apply(op, left, right)

    return compare


for _name, _op in {"eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "lt", "ge": "le"}.items():
    translates(f"{_name}.Tensor {_name}.Scalar")(_comparison(_op, swap=_name != _op))
for _op in ("and", "or", "xor", "not"):
    translates(f"logical_{_op}")(_primitive(_op))

translates("isnan")(lambda cx, x: cx.g.isnan(x.value))
translates("isinf")(lambda cx, x: cx.g.isinf(x.value))
translates("signbit")(lambda cx, x: cx.g.signbit(x.value))
translates("reciprocal")(_in_result_type(lambda g, x: g.apply("div", 1, x)))


@translates("abs")
def absolute(cx: Context, x: Tensor) -> Value:
    return x.value if x.dtype == DType.bool else cx.g.apply("abs", x.value)


@translates("frac")
def fraction(cx: Context, x: Tensor) -> Value:
    return cx.g.apply("sub", x.value, cx.g.apply("trunc", x.value))


def _sum(cx: Context, op: str, a: Operand, b: Operand, alpha: Scalar) -> Value:
    g, left, right = cx.g, _term(cx, a), _term(cx, b)
    if cx.dtype == DType.bool:
        return g.apply("or", left, g.apply("and", right, cx.cast(alpha, DType.bool)))
    if not isinstance(alpha, Number) and alpha == 1:
        return g.apply(op, left, right)
    scale = _term(cx, alpha)
    if cx.dtype not in FLOATS:
        return g.apply(op, left, g.apply("mul", right, scale))
    return g.apply("fma", right, scale if op == "add" else g.apply("neg", scale), left)


@translates("add.Tensor add.Scalar")
def add(cx: Context, a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    return _sum(cx, "add", a, b, alpha)


@translates("sub.Tensor sub.Scalar")
def subtract(cx: Context, a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    return _sum(cx, "sub", a, b, alpha)


@translates("rsub.Tensor rsub.Scalar")
def subtract_from(cx: Context, a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    return _sum(cx, "sub", b, a, alpha)


@translates("mul.Tensor mul.Scalar")
def multiply(cx: Context, a: Operand, b: Operand) -> Value:
    return cx.g.apply("and" if cx.dtype == DType.bool else "mul", _term(cx, a), _factor(cx, b))


def _reciprocal(cx: Context, x: Operand) -> Value:
    """CUDA inverts a scalar divisor in f64."""
    if isinstance(x, int | float) and x != 0:
        return _unrounded(cx, 1 / x)
    return cx.g.cast(cx.g.apply("div", 1, cx.cast(x, DType.f64)), widened(cx.dtype))


@translates("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor")
def divide(cx: Context, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Value:
    g = cx.g
    by_reciprocal = not cx.cpu_rounding and cx.dtype in FLOATS and _is_scalar(b)
    if by_reciprocal and rounding_mode is None:
        return g.apply("mul", _rounded(cx, a), _reciprocal(cx, b))
    if by_reciprocal and rounding_mode == "trunc":
        inverse = g.apply("div", 1, _unrounded(cx, b))
        return g.apply("trunc", g.apply("mul", _rounded(cx, a), inverse))
    if rounding_mode is None:
        return g.apply("div", _rounded(cx, a), _factor(cx, b))
    return _checking_divisor(cx, b, _whole_quotient(cx, a, b, rounding_mode))


def _whole_quotient(cx: Context, a: Operand, b: Operand, rounding_mode: str) -> Value:
    g = cx.g
    whole = g.floor_divide if rounding_mode == "floor" else g.trunc_divide
    if _is_exact_factor(cx, b):
        return whole(_rounded(cx, a), _unrounded(cx, b))
    if rounding_mode == "floor" and not cx.cpu_rounding:  # The CPU rounds each of its steps.
        return whole(_rounded(cx, a), _rounded(cx, b))
    return whole(cx.operand(a, cx.dtype), cx.operand(b, cx.dtype))


@translates("floor_divide floor_divide.Scalar")
def floor_divide(cx: Context, a: Operand, b: Operand) -> Value:
    return divide(cx, a, b, rounding_mode="floor")


@translates("pow.Tensor_Scalar")
def power(cx: Context, x: Tensor, exponent: Scalar) -> Value:
    g, base = cx.g, cx.operand(x, cx.dtype)
    if isinstance(exponent, Number) or abs(exponent) > 2**53:
        return g.apply("pow", base, cx.cast(exponent, cx.dtype))
    if cx.dtype not in FLOATS and exponent < 0:
        raise Untranslatable("an integer has no negative power")
    if cx.cpu_rounding and cx.dtype == DType.f16 and exponent in (3, -2):
        base = g.widen(base)
    return g.power(base, float(exponent))


def _nan_ignoring(op: str) -> Callable[..., Value]:
    def build(g: Graph, a: Value, b: Value) -> Value:
        unless_a = g.apply("select", g.isnan(b), a, g.apply(op, a, b))
        return g.apply("select", g.isnan(a), b, unless_a)

    return _in_result_type(build)


translates("fmax")(_nan_ignoring("max"))
translates("fmin")(_nan_ignoring("min"))


@translates("ldexp.Tensor")
def ldexp(cx: Context, x: Tensor, exponent: Tensor) -> Value:
    g = cx.g
    if exponent.dtype in FLOATS or x.dtype not in FLOATS:
        dtype = exponent.dtype if exponent.dtype in FLOATS else cx.dtype
        scale = g.cast(g.apply("exp2", cx.operand(exponent, dtype)), cx.dtype)
        return g.apply("mul", cx.operand(x, cx.dtype), scale)
    if cx.dtype == DType.f64:
        raise Untranslatable("two to the exponent may overflow where the result does not")
    steps = g.apply("min", g.apply("max", cx.operand(exponent, DType.i64), -1000), 1000)
    scale = g.bitcast(g.apply("shl", g.apply("add", steps, 1023), 52), DType.f64)
    return g.apply("mul", cx.operand(x, DType.f64), scale)


@translates("where.self")
def where(cx: Context, condition: Tensor, a: Operand, b: Operand) -> Value:
    chosen = cx.operand(condition, DType.bool)
    return cx.g.apply("select", chosen, cx.operand(a, cx.dtype), cx.operand(b, cx.dtype))


@translates("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(cx: Context, x: Tensor, mask: Tensor, fill: Operand) -> Value:
    return cx.g.apply(
        "select", cx.operand(mask, DType.bool), cx.fill(fill, cx.dtype), cx.operand(x, cx.dtype)
    )


@translates("clamp clamp.Tensor clamp_min clamp_min.Tensor")
def clamp(cx: Context, x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Value:
    value = cx.operand(x, cx.dtype)
    for op, bound in (("max", low), ("min", high)):
        if bound is not None:
            value = cx.g.apply(op, value, cx.operand(_within_type(cx, bound), cx.dtype))
    return value


def _within_type(cx: Context, bound: Operand) -> Operand:
    if isinstance(bound, Number):
        cx.fill(bound, cx.dtype)
    if isinstance(bound, int) and cx.dtype not in FLOATS and cx.dtype != DType.bool:
        bits = 8 * cx.results[0].element_size()
        low = 0 if cx.dtype == DType.u8 else -(2 ** (bits - 1))
        if not low <= bound < low + 2**bits:
            raise Untranslatable("a bound does not fit the tensor's type")
    return bound


translates("clamp_max clamp_max.Tensor")(lambda cx, x, high: clamp(cx, x, None, high))
translates("hardtanh")(lambda cx, x, low=-1, high=1: clamp(cx, x, low, high))


@translates("leaky_relu")
def leaky_relu(cx: Context, x: Tensor, slope: Scalar = 0.01) -> Value:
    g, value = cx.g, _rounded(cx, x)
    below = g.apply("mul", value, _unrounded(cx, slope))
    return g.apply("select", g.apply("lt", 0, value), value, below)


@translates("gelu")
def gelu(cx: Context, x: Tensor, *, approximate: str = "none") -> Value:
    return cx.g.gelu_tanh(x.value) if approximate == "tanh" else cx.g.gelu(x.value)


@translates("lerp.Scalar lerp.Tensor")
def lerp(cx: Context, start: Tensor, end: Tensor, weight: Operand) -> Value:
    amount = _rounded(cx, weight) if isinstance(weight, Tensor) else _unrounded(cx, weight)
    return cx.g.lerp(_rounded(cx, start), _rounded(cx, end), amount)


@translates("_to_copy prims.convert_element_type clone lift_fresh_copy detach_copy")
def convert(cx: Context, x: Operand, *_: Any, **placement: Any) -> Value:
    """Under `vmap`, PyTorch converts a Python number in this way too."""
    if placement.get("pin_memory"):
        raise Untranslatable("the result is pinned")
    return cx.cast(x, cx.dtype)


@translates("copy")
def copy(cx: Context, _: Tensor, source: Operand, non_blocking: bool = False) -> Value:
    return cx.operand(source, cx.dtype)
