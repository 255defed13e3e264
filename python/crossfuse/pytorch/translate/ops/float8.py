"""Casts to and from float8. The graph holds the codes as u8, and PyTorch views them as floats."""

from __future__ import annotations

import functools

import torch

from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.operators import overloads
from crossfuse.pytorch.tensors import DTYPES, FLOAT8
from crossfuse.pytorch.torch_internals import disable_current_modes
from crossfuse.pytorch.translate.context import Context
from crossfuse.pytorch.translate.values import Opaque, Tensor

_CASTS = frozenset(overloads("_to_copy prims.convert_element_type"))


def _has_float8(x: object) -> bool:
    return isinstance(x, torch.fx.Node) and getattr(x.meta.get("val"), "dtype", None) in FLOAT8


def is_cast(node: torch.fx.Node) -> bool:
    return node.target in _CASTS and _has_float8(node) != _has_float8(node.args[0])


def is_view(node: torch.fx.Node) -> bool:
    """Such as a transpose ahead of a scaled matmul. It computes nothing, so it is no fallback."""
    return getattr(node.target, "is_view", False) and any(map(_has_float8, (node, node.args[0])))


@functools.cache
def _saturates(dtype: torch.dtype) -> bool:
    """PyTorch's releases differ."""
    with disable_current_modes():
        return bool(torch.tensor(1e9, device="cpu").to(dtype).float().isfinite())


def translate(cx: Context, source: Tensor | Opaque) -> Tensor | Opaque:
    builder, before, after = cx.builder, cx.node.args[0].meta["val"], cx.results[0]
    for meta in (before, after):
        if reason := builder.obstacle(meta.view(torch.uint8) if meta.dtype in FLOAT8 else meta):
            raise Untranslatable(reason)
    if isinstance(source, Tensor):
        codes = cx.g.encode_float8(source.value, FLOAT8[after.dtype], _saturates(after.dtype))
        return Opaque(f"Crossfuse only converts {after.dtype}", bytes=Tensor(codes, after))
    if before.dtype not in FLOAT8:
        raise Untranslatable(source.reason)
    codes = source.bytes.value if source.bytes else builder.view_as_bytes(cx.node.args[0])
    value = cx.g.decode_float8(codes, FLOAT8[before.dtype])
    return Tensor(cx.g.cast(cx.g.reshape(value, cx.shape), DTYPES[after.dtype]), after)
