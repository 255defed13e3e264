"""Positions in rows that are already sorted."""

from __future__ import annotations

from typing import Any

from crossfuse._native import DType, Value
from crossfuse.pytorch.translate.context import Context, Operand, translates
from crossfuse.pytorch.translate.ops import indexing
from crossfuse.pytorch.translate.values import Tensor


@translates("searchsorted.Tensor searchsorted.Scalar")
def search_sorted(
    cx: Context,
    rows: Tensor,
    x: Operand,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    **_: Any,
) -> Value:
    dtype, ordered = cx.common_dtype(rows, x), rows.value
    if sorter is not None:
        ordered = indexing.gather(cx, rows, -1, sorter)
        ordered = cx.g.broadcast_to(ordered, cx.g.shape(rows.value))
    keys = DType.u8 if dtype == DType.bool else dtype
    operands = cx.g.cast(ordered, keys), cx.g.cast(cx.cast(x, dtype), keys)
    return cx.g.search_sorted(*operands, right or side == "right")


@translates("bucketize.Tensor bucketize.Scalar")
def bucketize(cx: Context, x: Operand, boundaries: Tensor, **settings: Any) -> Value:
    return search_sorted(cx, boundaries, x, **settings)
