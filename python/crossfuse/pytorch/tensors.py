"""The types and layouts of PyTorch's tensors.

Nothing here compares SymInts: that would add a guard, and a backward graph is compiled after the
guards are final.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from crossfuse._native import DType, Float8
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.torch_internals import formula, functions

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
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
NUMBER_DTYPES = {bool: DType.bool, int: DType.i64, float: DType.f64}
NARROW_FLOATS = frozenset({DType.f16, DType.bf16})
FLOATS = NARROW_FLOATS | {DType.f32, DType.f64}
# Kernels convert to and from these.
FLOAT8 = {
    torch.float8_e4m3fn: Float8.e4m3fn,
    torch.float8_e5m2: Float8.e5m2,
    torch.float8_e8m0fnu: Float8.e8m0fnu,
}
# A graph lacks these types, and sees their memory as another's.
CARRIERS = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
    **dict.fromkeys([*FLOAT8, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz], torch.uint8),
}
MAX_RANK = 16
LOWEST, HIGHEST = -(2**63), 2**63 - 1


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return DType.f32 if dtype in NARROW_FLOATS else dtype


def widen(x: torch.Tensor) -> torch.Tensor:
    return x.to(internals.get_computation_dtype(x.dtype))


def is_strided(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested


def obstacle(meta: Any) -> str | None:
    """Why kernels cannot read or write such a tensor, wherever it is."""
    if not isinstance(meta, torch.Tensor):
        return "PyTorch traced no tensor for it"
    if meta.dtype not in DTYPES:
        return f"Crossfuse has no {meta.dtype}"
    if not is_strided(meta):
        return "the tensor is not strided"
    if meta.is_neg() or meta.is_conj():
        return "the tensor is lazily negated"
    if len(meta.shape) > MAX_RANK:
        return f"the tensor has more than {MAX_RANK} dims"
    return None


def is_carried(x: Any) -> bool:
    return is_strided(x) and x.dtype in CARRIERS and not x.is_neg()


def to_carrier(x: torch.Tensor) -> torch.Tensor:
    """The same memory, unless it is lazily conjugated. Complex numbers gain a last dim of 2."""
    x = x.detach()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.view(torch.uint8)


def from_carrier(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """It is no view to autograd, which would forbid writes, and misread a base of another type."""
    return (torch.view_as_complex(x) if dtype.is_complex else x.view(dtype)).detach()


def carrier_like(meta: torch.Tensor) -> torch.Tensor:
    """The traced form of a tensor's carrier. One of an ordinary type is its own."""
    if meta.dtype not in CARRIERS:
        return meta
    return to_carrier(meta.conj() if meta.is_conj() else meta)


def storage_of(x: Any) -> int | None:
    """What identifies the memory of a strided tensor, or of a node's traced one."""
    x = x.meta.get("val") if isinstance(x, torch.fx.Node) else x
    return internals.storage_id(x) if is_strided(x) else None


def hint(size: int | torch.SymInt) -> int | None:
    """Its value in the call that was traced, unless that depends on data."""
    value = internals.traced_value(size) if isinstance(size, torch.SymInt) else size
    return value if isinstance(value, int) else None


def dim_order(meta: torch.Tensor) -> list[int]:
    """Its dims from the outermost, in the call that was traced."""
    return sorted(range(meta.dim()), key=lambda dim: -(hint(meta.stride(dim)) or 0))


def is_expanded(meta: torch.Tensor) -> bool:
    """Whether it repeats its elements along a dim of stride 0."""
    pairs = zip(meta.shape, meta.stride(), strict=True)
    return any(hint(stride) == 0 and formula(size) != 1 for size, stride in pairs)


def overlaps_itself(meta: torch.Tensor) -> bool:
    """Whether two elements may share an address, other than by expansion."""
    if not is_strided(meta):
        return False
    dims = [(hint(meta.stride(d)) or 0, hint(meta.shape[d]) or 0) for d in range(meta.dim())]
    walked = sorted((stride, size) for stride, size in dims if stride > 0 and size > 1)
    return any(outer < inner * size for (inner, size), (outer, _) in itertools.pairwise(walked))


def is_dense(meta: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether its elements fill their memory, with the dims in this order from the outermost."""

    shape, strides = meta.shape, meta.stride()
    if all(type(n) is int for n in (*shape, *strides)):  # SymPy takes fifty times as long.
        walked = [dim for dim in order if shape[dim] != 1]
        steps = [shape[dim] * strides[dim] for dim in walked[1:]]
        return not walked or [strides[dim] for dim in walked] == [*steps, 1]

    def unless_empty(expr: sympy.Expr) -> sympy.Expr:
        """PyTorch's strides have Max(1, size), which is the size if there are any elements."""
        return expr.replace(
            lambda e: e.func is functions.Max and len(e.args) == 2 and 1 in e.args,
            lambda e: e.args[0] * e.args[1],
        )

    expected = sympy.Integer(1)
    for dim in reversed(order):
        size, stride = formula(shape[dim]), formula(strides[dim])
        if size != 1 and unless_empty(stride - expected).expand() != 0:
            return False
        expected *= size
    return True


def is_row_major(x: torch.Tensor) -> bool:
    """A tensor that has no strides counts as one."""
    return x.layout != torch.strided or is_dense(x, range(x.dim()))
