"""What a script holds: names for the results of a definition's steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class Definition(Protocol):
    ops: Any


def _operator(op: str, *, reflected: bool = False) -> Callable[..., Any]:
    def call(self: Handle, *others: Any) -> Any:
        return getattr(self.definition.ops, op)(
            *((*others, self) if reflected else (self, *others))
        )

    return call


class Handle:
    def __init__(self, definition: Definition, index: int) -> None:
        self.definition = definition
        self.index = index

    def is_tensor(self) -> bool:
        return isinstance(self, Tensor)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", reflected=True)
    __neg__, __abs__, __invert__ = map(_operator, ("neg", "abs", "bitwise_not"))
    __pow__, __mod__ = map(_operator, ("pow", "mod"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __and__, __or__, __xor__ = map(_operator, ("bitwise_and", "bitwise_or", "bitwise_xor"))
    __lshift__, __rshift__ = map(_operator, ("bitwise_left_shift", "bitwise_right_shift"))
    # Python's own == would give a bool, which the next op would take for a constant.
    __eq__, __ne__ = map(_operator, ("eq", "ne"))
    __hash__ = object.__hash__


class Scalar(Handle):
    def __repr__(self) -> str:
        return f"S{self.index}"


class Tensor(Handle):
    def __init__(self, definition: Definition, index: int, ndim: int) -> None:
        super().__init__(definition, index)
        self.ndim = ndim

    def __repr__(self) -> str:
        return f"T{self.index}"

    size, shape = map(_operator, ("size", "shape"))
