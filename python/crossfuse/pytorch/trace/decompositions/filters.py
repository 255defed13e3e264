"""Resizing along one dim at a time, in which each pixel is a weighted sum of a few neighbours."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

aten = torch.ops.aten


def _keys(distance: Tensor, is_near: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return torch.where(is_near, near, far)


def cubic(fraction: Tensor, tap: Tensor) -> Tensor:
    """The weights of four taps, for a place that lies this far beyond the second."""
    distance = torch.where(tap < 2, fraction + (1 - tap), (tap - 1) - fraction)
    return _keys(distance, (tap == 1) | (tap == 2), -0.75)


@dataclass(frozen=True)
class Filter:
    radius: int
    weight: Callable[[Tensor], Tensor]  # Of a distance below the radius.


TRIANGLE = Filter(1, lambda distance: 1 - distance)
CUBIC = Filter(2, lambda distance: _keys(distance, distance < 1, -0.5))
LANCZOS = Filter(3, lambda distance: distance.sinc() * (distance / 3).sinc())


def along(values: Tensor, x: Tensor, dim: int) -> Tensor:
    """Lines the last dim of `values` up with that dim of x."""
    return values.view(*values.shape, *[1] * (x.dim() - 1 - dim))


def neighbours(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """`positions` has dims for the taps and the pixels, which take the place of `dim`."""
    return aten._unsafe_index(x, [*[None] * dim, positions.clamp(0, x.shape[dim] - 1)])


def _step(x: Tensor, dim: int, size: int, align_corners: bool, scale: float | None) -> Tensor:
    """From one pixel of the result to the next. Eager divides in the type that it computes in."""
    if scale is not None and scale > 0 and not align_corners:
        return x.new_full((), 1 / scale)
    if align_corners and size == 1:
        return x.new_zeros(())
    return x.new_full((), x.shape[dim] - align_corners) / x.new_full((), size - align_corners)


def interpolated(
    x: Tensor, dim: int, size: int, align_corners: bool, scale: float | None
) -> Tensor:
    """Bicubic. Taps beyond the edge repeat it."""
    step = _step(x, dim, size, align_corners, scale)
    pixel, tap = torch.arange(size, device=x.device).to(x.dtype), torch.arange(4, device=x.device)
    if align_corners:
        place = pixel * step
    else:
        place = torch.ops.prims.fma(pixel + 0.5, step.expand(size), x.new_full((size,), -0.5))
    below = place.floor().clamp(max=x.shape[dim] - 1)
    weights = cubic((place - below).clamp(0, 1), tap[:, None])
    taps = neighbours(x, dim, below.long() + (tap[:, None] - 1))
    return (taps * along(weights, x, dim)).sum(dim)


def antialiased(
    kind: Filter, x: Tensor, dim: int, size: int, align_corners: bool, scale: float | None
) -> Tensor:
    """The filter widens as the image shrinks. Taps beyond the edge are dropped."""
    length, step = x.shape[dim], _step(x, dim, size, align_corners, scale)
    if scale is not None and scale > 0 and not align_corners:
        reach = math.ceil(kind.radius / scale)
    else:
        divisor = torch.sym_max(size - align_corners, 1)
        reach = (kind.radius * (length - align_corners) + divisor - 1) // divisor
    tap = torch.arange(2 * torch.sym_max(reach, kind.radius) + 1, device=x.device)[:, None]
    stretch = step.clamp(min=1)
    centre = (torch.arange(size, device=x.device).to(x.dtype) + 0.5) * step
    first = (centre - kind.radius * stretch + 0.5).long().clamp(min=0)
    is_used = first + tap < (centre + kind.radius * stretch + 0.5).long().clamp(max=length)
    distance = ((first + tap - centre + 0.5) * (1 / stretch)).abs()
    weights = torch.where(is_used & (distance < kind.radius), kind.weight(distance), 0)
    total = weights.sum(0)
    weights = weights / torch.where(total == 0, 1, total)
    taps = torch.where(along(is_used, x, dim), neighbours(x, dim, first + tap), 0)
    return (taps * along(weights, x, dim)).sum(dim)
