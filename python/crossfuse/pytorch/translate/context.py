"""The table of translations, and what each has to work with."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from crossfuse._native import DType, Expr, Value
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.operators import overloads
from crossfuse.pytorch.tensors import DTYPES, FLOATS, HIGHEST, TORCH_DTYPES, hint
from crossfuse.pytorch.translate.graph_builder import GraphBuilder
from crossfuse.pytorch.translate.values import Number, Tensor

Scalar = Number | float  # A float annotation admits ints and bools.
Operand = Tensor | Scalar
Size = Number | int
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Translation:
    """`function` takes a Context and the op's arguments, and returns a Value for each result.

    The walk casts each to the traced type, and reshapes it, or broadcasts it from rank 0, to
    the traced shape.
    """

    function: Callable[..., Any]
    view: bool  # Its results share the memory of its first argument.


TRANSLATIONS: dict[Any, Translation] = {}
# Those of other libraries' ops, which may not exist yet. The walk enters each when it meets it.
BY_NAME: dict[str, Translation] = {}


def translates(names: str, *, view: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for op in overloads(names):
            TRANSLATIONS[op] = Translation(function, view)
        return function

    return register


def shares_memory(target: Any) -> bool:
    """Whether the op's result may be a view of its first argument."""
    translated_view = target in TRANSLATIONS and TRANSLATIONS[target].view
    return translated_view or target is operator.getitem or getattr(target, "is_view", False)


class Context:
    """One node that is being translated."""

    def __init__(self, builder: GraphBuilder, node: torch.fx.Node) -> None:
        self.builder = builder
        self.g = builder.graph
        self.node = node
        traced = node.meta["val"]
        self.results = list(traced) if isinstance(traced, list | tuple) else [traced]
        # In another device's graph, eager computes the tensors that are passed by value on the CPU.
        elsewhere = getattr(traced, "device", builder.device) != builder.device
        self.cpu_rounding = elsewhere or builder.rounding == "cpu"

    @property
    def dtype(self) -> DType:
        """Of the first result."""
        return DTYPES[self.results[0].dtype]

    @property
    def shape(self) -> list[Expr]:
        """Of the first result."""
        return self.builder.sizes.many(self.results[0].shape)

    def size(self, size: Size) -> Expr:
        if not isinstance(size, Number):
            return self.builder.sizes.one(size)
        if size.size is None:
            raise Untranslatable("a size depends on data")
        return size.size

    def constant(self, number: Scalar) -> Any:
        """The Python number, for an argument that decides the form of the translation."""
        if not isinstance(number, Number):
            return number
        if number.size is None or number.size.constant is None:
            raise Untranslatable("an argument that must be constant changes between calls")
        return number.size.constant

    def dim(self, x: Tensor, dim: Size) -> int:
        """Counted from 0. A tensor of rank 0 takes dims as if it had rank 1."""
        return int(self.constant(dim)) % max(x.rank, 1)

    def cast(self, x: Operand, dtype: DType) -> Value:
        """In its own shape."""
        if isinstance(x, Tensor):
            return self.g.cast(x.value, dtype)
        if isinstance(x, Number):
            return self.g.cast(self.builder.number_value(x), dtype)
        if not isinstance(x, int | float):
            raise Untranslatable(f"an operand is a {type(x).__name__}")
        return self.g.full([], x, dtype)

    def fill(self, x: Operand, dtype: DType) -> Value:
        """Like `cast`, for a number that eager refuses if the type cannot hold it."""
        value, like = self.cast(x, dtype), TORCH_DTYPES[dtype]
        if dtype == DType.bool or not isinstance(x, Number | Tensor):
            return value  # A constant has been tried on eager's kernel.
        limits = torch.finfo(like) if like.is_floating_point else torch.iinfo(like)
        low, high = -limits.max if dtype == DType.u8 else limits.min, limits.max
        if isinstance(x, Number) and x.size is not None:
            if high < HIGHEST:
                self.builder.sizes.assume((x.size - int(low)).min(int(high) - x.size))
        elif isinstance(x, Tensor) and torch.promote_types(x.meta.dtype, like) != like:
            g = self.g
            wide = g.widen(x.value) if x.dtype in FLOATS else self.cast(x, DType.i64)
            number = float if x.dtype in FLOATS else int
            fits = g.apply(
                "and", g.apply("le", number(low), wide), g.apply("le", wide, number(high))
            )
            if like.is_floating_point and x.dtype in FLOATS:
                fits = g.apply("or", fits, g.apply("or", g.isinf(wide), g.isnan(wide)))
            self.builder.checks.require(
                self.node, fits, f"value cannot be converted to {like} without overflow"
            )
        return value

    def operand(self, x: Operand, dtype: DType, shape: Sequence[Any] | None = None) -> Value:
        """Cast, and broadcast to a traced shape: by default, the first result's."""
        value = self.cast(x, dtype)
        if not isinstance(x, Tensor):
            return value
        target = self.results[0].shape if shape is None else shape
        have, want = self.g.shape(value), self.builder.sizes.many(target)
        # A size such as s // 8 stretches when it is 1, and PyTorch has then guarded that it is.
        pairs = zip(reversed(have), reversed(want), reversed(x.meta.shape), strict=False)
        fitted = [Expr(1) if a != b and hint(size) == 1 else a for a, b, size in pairs][::-1]
        if fitted != have:
            value = self.g.reshape(value, fitted)
        return self.g.broadcast_to(value, want)

    def at_least_1d(self, x: Tensor, dtype: DType | None = None) -> Value:
        value = self.cast(x, dtype or x.dtype)
        return value if x.rank else self.g.reshape(value, [1])

    def common_dtype(self, a: Operand, b: Operand) -> DType:
        """What eager promotes the two to."""

        def example(x: Operand) -> Any:
            return x.meta if isinstance(x, Tensor) else x.kind(1) if isinstance(x, Number) else x

        dtype = torch.result_type(example(a), example(b))
        if dtype not in DTYPES:
            raise Untranslatable(f"Crossfuse has no {dtype}")
        return DTYPES[dtype]
