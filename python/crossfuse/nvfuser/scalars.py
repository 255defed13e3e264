"""Follows arithmetic on scalars ahead of the run, since scripts compute sizes with it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from crossfuse._native import DType, Expr, Value
from crossfuse.nvfuser.builder import Builder, Operand, Term
from crossfuse.nvfuser.dtypes import is_integer
from crossfuse.pytorch.tensors import FLOATS


def _below(a: Expr, b: Expr) -> Expr:
    return (b - a).min(1).max(0)


def _is_set(a: Expr) -> Expr:
    return a.max(-a).min(1)


def _quotient(a: Expr, b: Expr) -> Expr | None:
    """Towards zero, where an Expr's own is downwards."""
    if b.highest < 0:
        a, b = -a, -b
    return a.max(0) // b - (-a).max(0) // b if b.lowest > 0 else None


def _rest(a: Expr, b: Expr) -> Expr | None:
    quotient = _quotient(a, b)
    return None if quotient is None else a - quotient * b


# On integers, which may be symbolic. A bool is 0 or 1.
_ON_SIZES: dict[str, Callable[..., Expr | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _quotient,
    "mod": _rest,
    "fmod": _rest,
    "remainder": lambda a, b: a % b if b.lowest > 0 else None,
    "minimum": Expr.min,
    "maximum": Expr.max,
    "abs": lambda a: a.max(-a),
    "lt": _below,
    "gt": lambda a, b: _below(b, a),
    "le": lambda a, b: 1 - _below(b, a),
    "ge": lambda a, b: 1 - _below(a, b),
    "ne": lambda a, b: _is_set(a - b),
    "eq": lambda a, b: 1 - _is_set(a - b),
    "where": lambda chosen, a, b: b + chosen * (a - b),
    "cast": lambda a: a,
    "signbit": lambda a: _below(a, Expr(0)),
    "logical_not": lambda a: 1 - _is_set(a),
    "logical_and": lambda a, b: _is_set(a) * _is_set(b),
    "logical_or": lambda a, b: _is_set(a).max(_is_set(b)),
}
# Where floats take part. These need constants, so a symbolic graph is handed their results.
_ON_NUMBERS: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in "add sub mul truediv lt le gt ge eq ne".split()},
    "div": operator.truediv,
    "reciprocal": lambda a: 1 / a,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "cast": lambda a: a,
}


def _holds(dtype: DType, size: Expr) -> bool:
    low, high = {DType.bool: (0, 1), DType.i32: (-(2**31), 2**31 - 1)}.get(dtype, (1, 0))
    return dtype == DType.i64 or (low <= size.lowest and size.highest <= high)


def _as_size(name: str, dtype: DType, terms: list[Term]) -> Expr | None:
    if dtype == DType.bool:
        name = name.replace("bitwise", "logical")
    sizes = [x.size for x in terms if x.size is not None]
    size = _ON_SIZES[name](*sizes) if name in _ON_SIZES and len(sizes) == len(terms) else None
    return size if size is not None and _holds(dtype, size) else None


def _as_number(name: str, terms: list[Term]) -> float | None:
    numbers = [x.number if x.size is None else x.size.constant for x in terms]
    if name not in _ON_NUMBERS or None in numbers:
        return None
    try:
        number = _ON_NUMBERS[name](*numbers)
    except (ArithmeticError, ValueError):
        return None
    return number if abs(number) <= 2**53 else None


def result(b: Builder, name: str, value: Value, *operands: Operand) -> Term:
    """The result of an elementwise op, with what is known of it if it is a scalar."""
    terms, dtype = [b.term(x) for x in operands], b.g.dtype(value)
    if any(x.is_tensor for x in terms):
        return Term(value)
    size, number = _as_size(name, dtype, terms), None
    if FLOATS & {dtype, *map(b.dtype, terms)}:
        number = _as_number(name, terms)
    if number is not None and dtype not in FLOATS:
        size, number = Expr(int(number if is_integer(dtype) else bool(number))), None
        size = size if _holds(dtype, size) else None
    sources = frozenset[int]().union(*(x.sources for x in terms))
    return Term(value, is_tensor=False, size=size, number=number, sources=sources)
