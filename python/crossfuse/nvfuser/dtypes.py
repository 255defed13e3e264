"""nvFuser's names for element types, and its rules of promotion."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable

import torch

from crossfuse._native import DType
from crossfuse.errors import InvalidArgumentError, UnsupportedError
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


def native(dtype: DataType) -> DType:
    if not isinstance(dtype, DataType) or dtype is DataType.Null:
        raise InvalidArgumentError(f"{dtype} is not an element type such as DataType.Float")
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
