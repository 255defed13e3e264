"""The ops on complex numbers, which are pairs of floats, and on float8, which is held as codes.

An op that only moves elements runs on each part. Any other takes float8 as Float.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from crossfuse._native import DType, Value
from crossfuse.errors import InvalidArgumentError, UnsupportedError
from crossfuse.nvfuser.builder import OPS, Builder, Operand, Term
from crossfuse.nvfuser.dtypes import (
    CARRIERS,
    COMPLEX_OF,
    DataType,
    carried_type,
    native,
    torch_dtype_to_nvfuser_dtype,
)
from crossfuse.pytorch.tensors import DTYPES, FLOAT8, FLOATS, widened
from crossfuse.pytorch.translate.ops import float8

Pair = tuple[Value, Value]
_PLAIN: dict[str, Callable[..., Any]] = {}
# For each op, the places and the names of the arguments whose elements end up in its result.
_MOVES: dict[str, tuple[int | str, ...]] = {
    **dict.fromkeys(
        """broadcast broadcast_in_dim expand reshape view permute squeeze slice stride_order set
        segment_set index_select select gather take_along_axis triu cat""".split(),
        (0, "arg", "arg1", "input", "tensors"),
    ),
    "pad": (0, "arg", 2, "value"),
    "scatter": (0, "arg", "arg1", 2, "src"),
    "where": (1, "chosen", 2, "other"),
    "full": (1, "fill_value", "arg"),
}
_SUMS: dict[str, tuple[int | str, ...]] = {
    "sum": (0, "arg"),
    "cumsum": (0, "arg", 2, "init"),
    "index_put_accumulate": (0, "acc", 2, "value"),
}
_FUNCTIONS = """add sub mul div neg pow sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan
    sinh cosh tanh asin acos atan asinh acosh atanh""".split()


def _flat(items: Sequence[Any]) -> list[Any]:
    return [x for item in items for x in (item if isinstance(item, list) else [item])]


def _type_of(x: Any) -> torch.dtype | None:
    if isinstance(x, DataType):
        return carried_type(x)
    return torch.complex128 if isinstance(x, complex) else getattr(x, "carried", None)


def _is_complex(x: Any) -> bool:
    return bool((dtype := _type_of(x)) and dtype.is_complex)


def _real(b: Builder, x: Operand) -> Term:
    """The real part, or the number that a code stands for."""
    term = b.term(x)
    if term.carried is None:
        return term
    if term.carried == torch.uint64:
        raise UnsupportedError("Crossfuse only moves UInt64")
    value = term.value if term.imag else float8.decode(b.g, term.value, term.carried)
    return Term(value, term.is_tensor)


def _pair(b: Builder, x: Operand, dtype: DType) -> Pair:
    real, imag = b.cast(_real(b, x), dtype), b.term(x).imag
    return real, b.g.cast(imag, dtype) if imag else b.g.full(b.g.shape(real), 0, dtype)


def _parts(b: Builder, x: Any, dtype: torch.dtype) -> list[Any]:
    """x in that type, as a Term for each part."""
    if x is None:
        return [None, None]
    if isinstance(x, list):
        return [*map(list, zip(*(_parts(b, item, dtype) for item in x), strict=True))]
    term = b.term(x)
    if dtype.is_complex:
        values = [*_pair(b, term, DTYPES[dtype.to_real()])]
    elif term.carried == dtype:
        values = [term.value]
    elif dtype in FLOAT8:
        values = [float8.encode(b.g, _real(b, term).value, dtype)]
    else:
        values = [b.cast(_real(b, term), DType.i64)]
    return [Term(value, term.is_tensor) for value in values]


def _joined(parts: Sequence[Term], dtype: torch.dtype) -> Term:
    imag = parts[1].value if dtype.is_complex else None
    first = parts[0]
    return Term(
        first.value, first.is_tensor, stride_order=first.stride_order, carried=dtype, imag=imag
    )


def _part_type(b: Builder, operands: Sequence[Operand]) -> DType:
    dtype = b.common_dtype(*(_real(b, x) for x in operands))
    return widened(dtype) if dtype in FLOATS else DType.f32


def _moved(b: Builder, name: str, given: dict[int | str, Any]) -> Term:
    places = [place for place in (_MOVES | _SUMS)[name] if given.get(place) is not None]
    sources = _flat([given[place] for place in places])
    named = [x for x in given.values() if isinstance(x, DataType) and x is not DataType.Null]
    if named:
        dtype = carried_type(named[0])
    elif name in ("where", "cat") and any(map(_is_complex, sources)):
        dtype = COMPLEX_OF[_part_type(b, sources)]
    else:
        types = {_type_of(x) for x in sources[: None if name in ("where", "cat") else 1]}
        dtype = types.pop() if len(types) == 1 else None
    if dtype is None or (name in _SUMS and not dtype.is_complex):
        return _on_floats(b, name, given)  # type: ignore[no-any-return]
    parts = {place: _parts(b, given[place], dtype) for place in places}
    carrier = torch_dtype_to_nvfuser_dtype(CARRIERS[dtype])
    rest = {
        key: carrier if named and x is named[0] else x
        for key, x in given.items()
        if key not in parts
    }
    results = [
        _call(b, name, {key: parts[key][k] if key in parts else rest[key] for key in given})
        for k in range(1 + dtype.is_complex)
    ]
    return _joined(results, dtype)


def _call(b: Builder, name: str, given: dict[int | str, Any]) -> Any:
    named = {key: x for key, x in given.items() if isinstance(key, str)}
    return _PLAIN[name](b, *(x for key, x in given.items() if isinstance(key, int)), **named)


def _on_floats(b: Builder, name: str, given: dict[int | str, Any]) -> Any:
    if any(map(_is_complex, _flat([*given.values()]))):
        raise UnsupportedError("it does not take complex numbers")

    def decoded(x: Any) -> Any:
        if isinstance(x, list):
            return [*map(decoded, x)]
        if isinstance(x, DataType) and carried_type(x):
            raise UnsupportedError(f"it does not give {x}")
        return _real(b, x) if isinstance(x, Term) else x

    return _call(b, name, {key: decoded(x) for key, x in given.items()})


def cast(b: Builder, arg: Operand, dtype: DataType) -> Term:
    if target := carried_type(dtype):
        return _joined(_parts(b, arg, target), target)
    value, imag = b.cast(_real(b, arg), native(dtype)), b.term(arg).imag
    if imag and dtype is DataType.Bool:
        value = b.g.apply("or", value, b.g.cast(imag, DType.bool))
    return Term(value, b.term(arg).is_tensor)


def _compute(b: Builder, name: str, z: Sequence[Pair], one: Pair) -> Pair | Value:
    g = b.g

    def apply(op: str, *operands: Pair) -> Pair:
        return g.apply_complex(op, operands)

    def either(test: Callable[..., Value]) -> Value:
        return g.apply("or", *(test(*parts) for parts in zip(*z, strict=True)))

    def logistic(top: Pair) -> Pair:
        return apply("div", top, apply("add", one, apply("exp", apply("neg", z[0]))))

    formulas: dict[str, Callable[[], Pair | Value]] = {
        "truediv": lambda: apply("div", *z),
        "reciprocal": lambda: apply("div", one, *z),
        "sigmoid": lambda: logistic(one),
        "silu": lambda: logistic(z[0]),
        "add_alpha": lambda: apply("add", z[0], apply("mul", *z[1:])),
        "sub_alpha": lambda: apply("sub", z[0], apply("mul", *z[1:])),
        "lerp": lambda: apply("add", z[0], apply("mul", apply("sub", *z[1::-1]), z[-1])),
        "addcmul": lambda: apply("add", z[0], apply("mul", z[1], apply("mul", *z[2:]))),
        "real": lambda: z[0][0],
        "imag": lambda: z[0][1],
        "abs": lambda: g.apply("hypot", *z[0]),
        "isreal": lambda: g.apply("eq", z[0][1], 0),
        "isnan": lambda: either(g.isnan),
        "isinf": lambda: either(g.isinf),
        "isfinite": lambda: g.apply("not", g.apply("or", either(g.isnan), either(g.isinf))),
        "ne": lambda: either(functools.partial(g.apply, "ne")),
        "eq": lambda: g.apply("not", either(functools.partial(g.apply, "ne"))),
        "logical_not": lambda: g.apply("not", either(lambda x: g.cast(x, DType.bool))),
    }
    if name not in formulas and name not in _FUNCTIONS:
        raise UnsupportedError("it does not take complex numbers")
    return formulas[name]() if name in formulas else apply(name, *z)


def _dispatch(name: str, b: Builder, *args: Any, **kwargs: Any) -> Any:
    operands = _flat([*args, *kwargs.values()])
    if not any(map(_type_of, operands)):
        return _PLAIN[name](b, *args, **kwargs)
    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    if name == "cast":
        return cast(b, *args, **kwargs)
    if name in _MOVES or name in _SUMS:
        return _moved(b, name, given)
    if name in ("shape", "size", "tensor_sizes", "sdpfa_bwd"):
        return _call(b, name, given)
    if not any(map(_is_complex, operands)):
        return _on_floats(b, name, given)
    if not all(isinstance(x, Term | int | float | complex) for x in operands):
        raise UnsupportedError("it does not take complex numbers")
    dtype = _part_type(b, operands)
    found = _compute(b, name, [_pair(b, x, dtype) for x in operands], _pair(b, 1.0, dtype))
    is_tensor = any(b.term(x).is_tensor for x in operands)
    if isinstance(found, tuple):
        return _joined([Term(x, is_tensor) for x in found], COMPLEX_OF[dtype])
    return Term(found, is_tensor)


def _imag(b: Builder, arg: Operand) -> Term:
    raise InvalidArgumentError("it takes a complex operand")


def extend_all() -> None:
    """Makes every op of the table take these types."""
    _PLAIN.update(OPS, imag=_imag)
    OPS.update({name: functools.partial(_dispatch, name) for name in _PLAIN})
