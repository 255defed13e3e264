"""Adaptive pooling, whose windows may differ in length, and unpooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from crossfuse.pytorch.tensors import widen
from crossfuse.pytorch.torch_internals import suggest_memory_format
from crossfuse.pytorch.trace.decompositions.filters import along, neighbours

aten = torch.ops.aten


def _windows(length: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The positions in each window, which may run on past its end, and those ends."""
    longest = length // count if guard_or_false(length % count == 0) else length // count + 2
    window = torch.arange(count, device=device)
    positions = window * length // count + torch.arange(longest, device=device)[:, None]
    return positions, ((window + 1) * length + count - 1) // count


def _sums(x: Tensor, dim: int, count: int) -> Tensor:
    positions, ends = _windows(x.shape[dim], count, x.device)
    return torch.where(along(positions < ends, x, dim), neighbours(x, dim, positions), 0).sum(dim)


def _shares(sums: Tensor, image: Sequence[int]) -> Tensor:
    for dim, length in enumerate(image, sums.dim() - len(image)):
        positions, ends = _windows(length, sums.shape[dim], sums.device)
        sums = sums / along(ends - positions[0], sums, dim)
    return sums


def _is_regular(x: Tensor, counts: Sequence[int]) -> bool:
    fits = x.dim() - len(counts) in (1, 2) and x.is_floating_point()
    return fits and all(n > 0 for n in (*x.shape[1:], *counts))


def _laid_out(result: Tensor, x: Tensor) -> Tensor:
    return result.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def average(x: Tensor, counts: Sequence[int]) -> Any:
    """On the CPU, eager rounds a 16-bit sum after each term."""
    if not _is_regular(x, counts) or (x.is_cpu and x.element_size() == 2):
        return NotImplemented
    sums = widen(x)
    for dim, count in enumerate(counts, x.dim() - len(counts)):
        sums = _sums(sums, dim, count)
    return _shares(sums, x.shape[-len(counts) :]).to(x.dtype).contiguous()


def average_backward(rank: int, grad: Tensor, x: Tensor) -> Any:
    """The windows that hold a pixel are those that pooling in the other direction would take."""
    if not _is_regular(x, grad.shape[-rank:]):
        return NotImplemented
    shares = _shares(widen(grad), x.shape[-rank:])
    for dim in range(x.dim() - rank, x.dim()):
        shares = _sums(shares, dim, x.shape[dim])
    return _laid_out(shares, x) if rank == 2 else shares.to(x.dtype).contiguous()


def maximum(x: Tensor, counts: Sequence[int]) -> Any:
    """Of equal elements eager takes the first, and of NaNs the last."""
    if not _is_regular(x, counts):
        return NotImplemented
    rank, first = len(counts), x.dim() - len(counts)
    pixels = torch.zeros((), dtype=torch.int64, device=x.device)
    for i, (length, count) in enumerate(zip(x.shape[first:], counts, strict=True)):
        positions, ends = _windows(length, count, x.device)
        shape = [1] * (2 * rank)
        shape[i], shape[rank + i] = positions.shape
        pixels = pixels * length + torch.minimum(positions, ends - 1).view(shape)
    pixels = pixels.flatten(0, rank - 1)
    taps = aten._unsafe_index(x.flatten(first), [*[None] * first, pixels])
    best, beyond = taps.amax(first, keepdim=True), math.prod(x.shape[first:])
    ranks = torch.where(taps.isnan(), -pixels, torch.where(taps == best, pixels, beyond))
    results = best.squeeze(first), ranks.amin(first).abs()
    layout = suggest_memory_format(x) if rank == 2 else torch.contiguous_format
    return tuple(y.contiguous(memory_format=layout) for y in results)


def maximum_backward(rank: int, grad: Tensor, x: Tensor, pixels: Tensor) -> Tensor:
    shares = widen(grad).flatten(-rank)
    zeros = shares.new_zeros(*x.shape[:-rank], math.prod(x.shape[-rank:]))
    sums = zeros.scatter_add(-1, pixels.flatten(-rank), shares).view(x.shape)
    return _laid_out(sums, x) if rank == 2 else sums.to(x.dtype)


def unpool(x: Tensor, pixels: Tensor, image: Sequence[int], *_: Any) -> Any:
    rank = len(image)
    if not _is_regular(x, image) or pixels.shape != x.shape or pixels.dtype != torch.int64:
        return NotImplemented
    zeros = x.new_zeros(*x.shape[:-rank], math.prod(image))
    result = zeros.scatter(-1, pixels.flatten(-rank), x.flatten(-rank)).unflatten(-1, image)
    return _laid_out(result, x) if rank == 2 else result
