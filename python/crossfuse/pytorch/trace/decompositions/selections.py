"""Ops that count, match or place elements, and whose results' sizes are known beforehand."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from crossfuse.pytorch.operators import CHECK
from crossfuse.pytorch.tensors import widen
from crossfuse.pytorch.trace.decompositions.filters import along

aten = torch.ops.aten
# Up to this many candidates, comparing with each is quicker than a scatter or a search.
_FEW = 64


def histogram(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Any:
    if x.element_size() < 4 or bins < 1 or not -math.inf < low <= high < math.inf:
        return NotImplemented
    if x.is_cpu and not x.is_floating_point():
        return NotImplemented
    values = x.flatten() if x.is_floating_point() else x.flatten().long()
    first, last = values.new_full((), low), values.new_full((), high)
    if low == high:
        if x.numel() > 0:
            first, last = values.amin(), values.amax()
        CHECK(first.isfinite() & last.isfinite(), "the range of the elements is not finite")
        margin = (first == last).to(values.dtype)
        first, last = first - margin, last + margin
    rounding = None if x.is_floating_point() else "trunc"
    place = torch.div((values - first) * bins, last - first, rounding_mode=rounding)
    place = place.long().clamp(0, bins - 1)
    inside = (values >= first) & (values <= last)
    if bins <= _FEW:
        hits = inside & (place == torch.arange(bins, device=x.device)[:, None])
        return hits.sum(1).to(x.dtype)
    return aten._unsafe_index_put(place.new_zeros(bins), [place], inside.long(), True).to(x.dtype)


def is_in(x: Any, among: Any, *, assume_unique: bool = False, invert: bool = False) -> Any:
    if any(getattr(y, "dtype", None) == torch.bool for y in (x, among)):
        return NotImplemented
    if not isinstance(among, Tensor):
        found = x == among
    elif not isinstance(x, Tensor):
        found = (among == x).any()
    elif among.numel() <= _FEW:
        dtype = torch.result_type(x, among)
        found = (x.to(dtype).unsqueeze(-1) == among.to(dtype).flatten()).any(-1)
    else:
        dtype = torch.result_type(x, among)
        # A NaN matches nothing, and would mislead the search.
        keys, wanted = among.to(dtype).flatten(), x.to(dtype).contiguous()
        ordered = keys.sort().values
        bounds = (
            torch.where(ordered.isnan(), math.inf, ordered) if dtype.is_floating_point else ordered
        )
        place = torch.searchsorted(bounds, wanted).clamp(max=keys.numel() - 1)
        found = aten._unsafe_index(ordered, [place]) == wanted
    return (~found if invert else found).contiguous()


def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if mask.dtype != torch.bool or source.dtype != x.dtype or 0 in (source.numel(), x.numel()):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    # A mask of whole rows, as of an image's tokens, is counted row by row.
    rank = mask.dim()
    while rank > 0 and mask.stride(rank - 1) == 0:
        rank -= 1
    width, rows = math.prod(x.shape[rank:]), mask[(..., *[0] * (x.dim() - rank))].reshape(-1, 1)
    CHECK(rows.sum() * width <= source.numel(), "the mask has more ones than source has elements")
    place = (rows.cumsum(0) - 1) * width + torch.arange(width, device=x.device)
    taken = aten._unsafe_index(source.flatten(), [place.clamp(0, source.numel() - 1)])
    return torch.where(mask, taken.view(x.shape), x).contiguous()


def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *how: Any, **named: Any
) -> Any:
    if x.dim() == 0 or index.dim() != 1 or source.dim() != x.dim():
        return NotImplemented
    spread = along(index.long(), x, dim % x.dim()).expand(source.shape)
    return x.scatter_reduce(dim, spread, source, *how, **named)


def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    if index.numel() != source.numel() or x.numel() == 0:
        return NotImplemented
    flat = x.flatten().index_put([index.flatten()], source.flatten(), accumulate)
    return torch.empty_like(x).copy_(flat.view(x.shape))


def renormalize_rows(table: Tensor, index: Tensor, limit: float, order: float) -> Any:
    """What `max_norm` does to the rows of an embedding that are looked up."""
    if table.dim() != 2 or table.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    index = index.flatten()
    rows = table[index]
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    return table.index_put(
        [index], torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    )


def distances(a: Tensor, b: Tensor, order: float, mode: int | None) -> Any:
    """`cdist` has already sent elsewhere the Euclidean ones that a product computes."""
    if a.dtype not in (torch.float32, torch.float64) or a.dtype != b.dtype or a.shape[-1] == 0:
        return NotImplemented
    if order == 2 and (mode == 1 or (not mode and max(a.shape[-2], b.shape[-2]) > 25)):
        return NotImplemented
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1).contiguous()


def log_cumulative_sum(x: Tensor, dim: int) -> Any:
    """By doubling, since no one shift keeps the exponentials of all prefixes in range."""
    if not x.is_floating_point() or x.dim() == 0:
        return NotImplemented
    total, shift, later = widen(x), 1, [0, 0] * (x.dim() - 1 - dim % x.dim())
    while shift < x.shape[dim]:
        total = total.logaddexp(aten.constant_pad_nd(total, [*later, shift, -shift], -math.inf))
        shift *= 2
    return total.to(x.dtype).contiguous()
