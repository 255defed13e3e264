"""Arithmetic on Python numbers that are not sizes, done in kernels so that it costs no call."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from crossfuse._native import Value
from crossfuse.pytorch.tensors import NUMBER_DTYPES
from crossfuse.pytorch.torch_internals import sym_sqrt
from crossfuse.pytorch.translate.context import Context
from crossfuse.pytorch.translate.values import Number, Tensor

# Integers are left to Python, whose own do not wrap.
_FLOAT = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.neg: "neg",
    operator.truediv: "div",
    operator.pow: "pow",
    math.sqrt: "sqrt",
    torch.sym_sqrt: "sqrt",
    sym_sqrt: "sqrt",
}
# Each with whether its operands change places.
_LOGIC = {
    operator.eq: ("eq", False),
    operator.ne: ("ne", False),
    operator.lt: ("lt", False),
    operator.le: ("le", False),
    operator.gt: ("lt", True),
    operator.ge: ("le", True),
    operator.and_: ("and", False),
    operator.or_: ("or", False),
}


def translate(cx: Context, number: Number, args: Sequence[Any]) -> Value | None:
    """The value of the node that makes `number`, or None if Python must compute it."""
    target = cx.node.target
    dtype = NUMBER_DTYPES[number.kind]
    if target is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], Tensor):
        return cx.g.reshape(cx.cast(args[0], dtype), [])
    if not all(map(_is_at_hand, args)):
        return None
    if target is torch.sym_float:
        return cx.cast(args[0], dtype)
    kinds = {x.kind if isinstance(x, Number) else type(x) for x in args}
    if cx.builder.exported and number.kind is bool and target in _LOGIC:
        name, swaps = _LOGIC[target]
        common = NUMBER_DTYPES[float if float in kinds else int if int in kinds else bool]
        return cx.g.apply(name, *(cx.cast(arg, common) for arg in (args[::-1] if swaps else args)))
    op = _FLOAT.get(target) if number.kind is float else None
    return cx.g.apply(op, *(cx.cast(arg, dtype) for arg in args)) if op else None


def _is_at_hand(x: Any) -> bool:
    if isinstance(x, Number):
        return x.size is not None or x.value is not None or x.node.op == "placeholder"
    return isinstance(x, float) or (isinstance(x, int) and abs(x) < 2**63)
