"""Conversions between floats and the codes of float8, which a graph holds as u8."""

from __future__ import annotations

import functools

import torch

from crossfuse._native import Graph, Value
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.tensors import FLOAT8
from crossfuse.pytorch.torch_internals import disable_current_modes


@functools.cache
def _saturates(dtype: torch.dtype) -> bool:
    """PyTorch's releases differ."""
    with disable_current_modes():
        return bool(torch.tensor(1e9, device="cpu").to(dtype).float().isfinite())


def _check(dtype: torch.dtype) -> None:
    if dtype not in FLOAT8:
        raise Untranslatable(f"Crossfuse does not convert {dtype}")


def encode(g: Graph, x: Value, dtype: torch.dtype) -> Value:
    _check(dtype)
    return g.encode_float8(x, FLOAT8[dtype], _saturates(dtype))


def decode(g: Graph, codes: Value, dtype: torch.dtype) -> Value:
    _check(dtype)
    return g.decode_float8(codes, FLOAT8[dtype])
