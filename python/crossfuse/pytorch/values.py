"""What the nodes of an FX graph become while it is imported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from crossfuse._native import DType, Expr, Float8, Value

DTYPES = {
    torch.bool: DType.bool,
    torch.int8: DType.i8,
    torch.uint8: DType.u8,
    torch.int16: DType.i16,
    torch.int32: DType.i32,
    torch.int64: DType.i64,
    torch.float16: DType.f16,
    torch.bfloat16: DType.bf16,
    torch.float32: DType.f32,
    torch.float64: DType.f64,
}
NARROW_FLOATS = frozenset({DType.f16, DType.bf16})
FLOATS = NARROW_FLOATS | {DType.f32, DType.f64}
# Kernels convert to and from these, and do nothing else with them.
FLOAT8 = {torch.float8_e4m3fn: Float8.e4m3fn, torch.float8_e5m2: Float8.e5m2}
MAX_RANK = 16

# A compiled graph. It empties its list of arguments, so that they can be freed while it runs.
BoxedFunction = Callable[[list[Any]], Any]


class Untranslatable(Exception):
    """The node has no exact translation, so it runs in PyTorch. The message says why."""


@dataclass(eq=False)
class Tensor:
    """A tensor whose elements the graph knows."""

    value: Value
    meta: torch.Tensor  # As traced, with the strides that eager would give it.
    base: Tensor | None = None  # The tensor whose memory it views.
    buffer: Value | None = (
        None  # The same elements in memory, once something has needed them there.
    )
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
    bytes: Tensor | None = None  # Of a float8 tensor that the graph computes: its codes, as u8.


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return DType.f32 if dtype in NARROW_FLOATS else dtype


def obstacle(meta: Any) -> str | None:
    """Why kernels cannot read or write such a tensor, wherever it is."""
    if not isinstance(meta, torch.Tensor):
        return "PyTorch traced no tensor for it"
    if meta.dtype not in DTYPES:
        return f"Crossfuse has no {meta.dtype}"
    if meta.layout != torch.strided or meta.is_nested:
        return "the tensor is not strided"
    if meta.is_neg() or meta.is_conj():
        return "the tensor is lazily negated"
    if len(meta.shape) > MAX_RANK:
        return f"the tensor has more than {MAX_RANK} dims"
    return None


def storage_of(x: Any) -> int | None:
    """What identifies the memory of a strided tensor, or of a node's traced one."""
    x = x.meta.get("val") if isinstance(x, torch.fx.Node) else x
    is_strided = isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested
    return int(x.untyped_storage()._cdata) if is_strided else None
