"""What the nodes of an FX graph become while it is translated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from crossfuse._native import DType, Expr, Graph, Value
from crossfuse.pytorch.tensors import DTYPES
from crossfuse.pytorch.torch_internals import formula
from crossfuse.pytorch.translate.sizes import Sizes


@dataclass(eq=False)
class Tensor:
    """A tensor whose elements the graph knows."""

    value: Value
    meta: torch.Tensor  # As traced, with the strides that eager would give it.
    base: Tensor | None = None  # The tensor whose memory it views.
    buffer: Value | None = None  # The same elements in memory, once they are needed there.
    is_aliased: bool = False  # Another buffer views its memory, and so relies on its strides.
    # It views an input after its mutation. The memory holds these elements only when the run ends.
    awaits_update: bool = False
    # It is a CPU tensor of rank 0 among another device's, which kernels take by value.
    by_value: bool = False

    @property
    def dtype(self) -> DType:
        return DTYPES[self.meta.dtype]

    @property
    def rank(self) -> int:
        return len(self.meta.shape)

    @property
    def root(self) -> Tensor:
        return self.base or self


@dataclass(eq=False)
class Number:
    """A Python number that may change from call to call."""

    node: torch.fx.Node
    kind: type  # bool, int or float.
    size: Expr | None = None  # If it is known before the run starts.
    value: Value | None = None  # Of rank 0.


@dataclass(eq=False)
class Opaque:
    """Something that only PyTorch can work on."""

    reason: str
    can_be_carried: bool = False  # It is a call's finished result, of one of the carried types.


@dataclass(eq=False)
class Carried:
    """A tensor of a type that the graph lacks. Only the translations of carried.py take it."""

    meta: torch.Tensor
    carrier: Tensor  # Its memory.
    parts: list[Tensor]  # In its own shape: the real and the imaginary parts, or else the codes.
    is_held: bool = False  # PyTorch has its object.

    @property
    def reason(self) -> str:
        return f"it has no translation for {self.meta.dtype}"


def carrier_of(x: Any) -> Any:
    return x.carrier if isinstance(x, Carried) else x


def is_in_graph(x: object) -> bool:
    """Whether a run can make its Python object without the help of a call."""
    return not x.by_value if isinstance(x, Tensor) else isinstance(x, Number) and x.size is not None


@dataclass(frozen=True)
class Buffers:
    """Puts tensors in memory, with eager's strides, and sharing what they would share in eager."""

    graph: Graph
    sizes: Sizes

    def of(self, x: Tensor) -> Value:
        if x.buffer is None and x.base is None:
            x.buffer = self.graph.materialize(x.value, self.sizes.many(x.meta.stride()))
        elif x.buffer is None:
            x.buffer = self.alias(x.root, *self.sizes.layout(x.meta), self.offset_in_root(x))
        return x.buffer

    def alias(self, root: Tensor, shape: list[Expr], strides: list[Expr], offset: Expr) -> Value:
        root.is_aliased = True
        return self.graph.alias(self.of(root), shape, strides, offset)

    def offset_in_root(self, x: Tensor) -> Expr:
        start, root_start = (formula(t.meta.storage_offset()) for t in (x, x.root))
        return self.sizes.convert((start - root_start).expand())
