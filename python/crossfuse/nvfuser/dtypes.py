"""nvFuser's names for element types, and its rules of promotion."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from typing import Any

import torch

from crossfuse._native import DType
from crossfuse.errors import InvalidArgumentError, UnsupportedError
from crossfuse.pytorch import tensors
from crossfuse.pytorch.tensors import DTYPES, FLOATS, TORCH_DTYPES


class DataType(enum.Enum):
    """Each value is PyTorch's name for the type, if it has one."""

    Bool = "bool"
    Byte = "uint8"
    Char = "int8"
    Short = "int16"
    Int32 = "int32"
    Int = "int64"
    Index = "index"
    UInt64 = "uint64"
    Half = "float16"
    BFloat16 = "bfloat16"
    Float = "float32"
    Double = "float64"
    ComplexFloat = "complex64"
    ComplexDouble = "complex128"
    Float8_e4m3fn = "float8_e4m3fn"
    Float8_e5m2 = "float8_e5m2"
    Float8_e8m0fnu = "float8_e8m0fnu"
    Float4_e2m1fn = "float4_e2m1fn"
    Float4_e2m1fn_x2 = "float4_e2m1fn_x2"
    Null = "null"


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype) -> DataType:
    try:
        return DataType(str(dtype).removeprefix("torch."))
    except ValueError:
        raise UnsupportedError(f"no DataType stands for {dtype}") from None


def python_scalar_to_nvfuser_dtype(number: complex) -> DataType:
    kinds = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
    if type(number) not in kinds:
        raise InvalidArgumentError(f"{number!r} is not a Python number")
    return DataType(kinds[type(number)])


# UInt64 only holds the state of attention's random numbers.
CARRIERS = tensors.CARRIERS | {torch.uint64: torch.int64}
COMPLEX_OF = {DType.f32: torch.complex64, DType.f64: torch.complex128}


def carried_type(dtype: DataType) -> torch.dtype | None:
    """PyTorch's name for it, if a graph holds it as another type."""
    found = getattr(torch, dtype.value, None) if isinstance(dtype, DataType) else None
    return found if found in CARRIERS else None


def as_graph_sees(x: Any) -> Any:
    """An input, or its carrier if it has one."""
    if tensors.is_carried(x):
        return tensors.to_carrier(x)
    return x.view(torch.int64) if tensors.is_strided(x) and x.dtype == torch.uint64 else x


def native(dtype: DataType) -> DType:
    """Of a carried type, that of its parts."""
    if not isinstance(dtype, DataType) or dtype is DataType.Null:
        raise InvalidArgumentError(f"{dtype} is not an element type such as DataType.Float")
    if carried := carried_type(dtype):
        return DTYPES[CARRIERS[carried]]
    found = DType.i64 if dtype is DataType.Index else DTYPES.get(getattr(torch, dtype.value, None))
    if found is None:
        raise UnsupportedError(f"Crossfuse has no {dtype}")
    return found


def is_integer(dtype: DType) -> bool:
    return dtype != DType.bool and dtype not in FLOATS


def promote(operands: Iterable[tuple[int, DType]]) -> DType:
    """The common type of (precedence, type) pairs.

    Among bools, integers and floats, the last kind that is present wins. Within that kind, only the
    operands of the highest precedence count.
    """
    ranked = [((dtype in FLOATS, dtype != DType.bool, rank), dtype) for rank, dtype in operands]
    top = max(standing for standing, _ in ranked)
    winners = (TORCH_DTYPES[dtype] for standing, dtype in ranked if standing == top)
    return DTYPES[functools.reduce(torch.promote_types, winners)]
