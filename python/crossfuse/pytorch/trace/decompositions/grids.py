"""`grid_sample` and `fold`, as gathers. Autograd differentiates the first one's pieces."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true

from crossfuse.pytorch.tensors import widen
from crossfuse.pytorch.trace.decompositions.filters import cubic

aten = torch.ops.aten
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
# A sum of more shifted copies than this is a reduction.
_MOST_TERMS = 8


def _bounded(place: Tensor, length: int, padding: int, align_corners: bool) -> Tensor:
    """As in eager, a place on the border has no gradient."""
    if padding == _ZEROS:
        return place
    if padding == _REFLECTION:
        low, span = (0.0, length - 1) if align_corners else (-0.5, length)
        if span == 0:
            return torch.zeros_like(place)
        gone = torch.where(place < low, low - place, place - low)
        gone = gone - (gone / (2 * span)).detach().trunc() * (2 * span)
        place = torch.where(gone < span, gone, 2 * span - gone) + low
    place = torch.where(place > 0, place, 0)
    return torch.where(place < length - 1, place, length - 1)


def _taps(
    coordinate: Tensor, length: int, taps: list[Tensor], mode: int, padding: int, aligned: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one dim, the place and the weight of each tap."""
    bounded = functools.partial(_bounded, length=length, padding=padding, align_corners=aligned)
    place = coordinate + 1
    place = place * ((length - 1) / 2) if aligned else place * (length / 2) - 0.5
    place = place if mode == _CUBIC else bounded(place)
    if mode == _NEAREST:  # Its weight is 1, in a form that gives the grid a gradient of zeros.
        return [(place.round(), torch.where(tap == 0, 1, place)) for tap in taps]
    below = place.detach().floor()
    fraction = place - below
    if mode == _CUBIC:
        return [(bounded(below + (tap - 1)), cubic(fraction, tap)) for tap in taps]
    return [(below + tap, torch.where(tap == 1, fraction, 1 - fraction)) for tap in taps]


def sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    rank = x.dim() - 2
    fits = rank in (2, 3) and grid.dim() == x.dim() and (mode != _CUBIC or rank == 2)
    if not (fits and x.is_floating_point() and (x.dtype, x.device) == (grid.dtype, grid.device)):
        return NotImplemented
    if grid.shape[0] != x.shape[0] or grid.shape[-1] != rank or not guard_or_true(x.numel() > 0):
        return NotImplemented
    # The dims are the batch, the channels, the taps and the result's pixels. Taps along a dim make
    # the gradient one scatter, and taps that are written out are quicker to read.
    points, planes = widen(grid).flatten(1, -2)[:, None, None], widen(x).flatten(2)
    width = {_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}[mode]
    is_stacked = mode == _CUBIC or (x.requires_grad and torch.is_grad_enabled())
    numbers = torch.arange(width**rank, device=x.device)[:, None]
    whole = torch.int32 if statically_known_true(planes.shape[2] < 2**31) else torch.int64
    lines = []
    for dim, length in enumerate(x.shape[2:]):
        taps = [numbers // width ** (rank - 1 - dim) % width]
        taps = taps if is_stacked else [numbers.new_full((), tap) for tap in range(width)]
        found = _taps(points[..., rank - 1 - dim], length, taps, mode, padding, align_corners)
        step = math.prod(x.shape[3 + dim :])
        lines.append([(at.to(whole) * step, (at >= 0) & (at <= length - 1), w) for at, w in found])
    batch, channel = (torch.arange(n, device=x.device) for n in x.shape[:2])
    terms = []
    for corner in itertools.product(*lines):
        pixel, inside, weight = (
            functools.reduce(join, values)
            for join, values in zip(
                (torch.add, operator.and_, torch.mul), zip(*corner, strict=True), strict=True
            )
        )
        index = [batch.view(-1, 1, 1, 1), channel.view(-1, 1, 1), torch.where(inside, pixel, 0)]
        terms.append(torch.where(inside, aten._unsafe_index(planes, index), 0) * weight)
    mixed = functools.reduce(torch.add, terms)
    mixed = mixed.sum(2) if is_stacked else mixed.squeeze(2)
    return mixed.to(x.dtype).contiguous().view(*x.shape[:2], *grid.shape[1:-1])


def grid_sampler(x: Tensor, grid: Tensor, *settings: Any) -> Any:
    """The form that `grid_sample` calls."""
    result = sample(x, grid, *settings)
    if result is NotImplemented:
        return (aten.grid_sampler_3d if x.dim() == 5 else aten.grid_sampler_2d)(x, grid, *settings)
    return result


def _pad(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    return F.pad(x, [0, 0] * (x.dim() - 1 - dim) + [before, after])


def _overlap_add(
    x: Tensor, dim: int, length: int, step: int, padding: int, dilation: int
) -> Tensor:
    """Replaces a dim of taps, and the next, of windows, by the line that they were taken from.

    Position q * step + phase takes only the taps phase, phase + step and so on, from the windows
    q, q - 1 and so on.
    """
    if step > 1 and dilation > 1:
        x, dilation = _pad(x.unsqueeze(dim + 1), dim + 1, 0, dilation - 1).flatten(dim, dim + 1), 1
    terms, count = -(-x.shape[dim] // step), x.shape[dim + 1]
    x = _pad(x, dim, 0, terms * step - x.shape[dim]).unflatten(dim, (terms, step))
    x = x.transpose(dim + 1, dim + 2)
    reach = (terms - 1) * dilation
    if statically_known_true(terms <= _MOST_TERMS):
        shifts = ((x.select(dim, i), i * dilation) for i in range(terms))
        total = functools.reduce(operator.add, (_pad(y, dim, n, reach - n) for y, n in shifts))
    else:
        term = torch.arange(terms, device=x.device)[:, None]
        window = torch.arange(count + reach, device=x.device) + (reach - term * dilation)
        padded = _pad(x, dim + 1, reach, reach)
        total = aten._unsafe_index(padded, [*[None] * dim, term, window]).sum(dim)
    line = total.flatten(dim, dim + 1)
    return _pad(line, dim, -padding, length + padding - line.shape[dim])


def fold(x: Tensor, image: Sequence[int], *settings: Sequence[int]) -> Any:
    window, dilation, padding, step = settings
    if any(len(setting) != 2 for setting in (image, *settings)) or x.dim() not in (2, 3):
        return NotImplemented
    if not x.is_floating_point() or min(*image, *window, *dilation, *step) < 1 or min(padding) < 0:
        return NotImplemented
    counts = [
        (n + 2 * p - d * (k - 1) - 1) // s + 1
        for n, k, d, p, s in zip(image, *settings, strict=True)
    ]
    channels, rest = x.shape[-2] // math.prod(window), x.shape[-2] % math.prod(window)
    if rest != 0 or channels < 1 or min(counts) < 1 or math.prod(counts) != x.shape[-1]:
        return NotImplemented
    y = widen(x).reshape(*x.shape[:-2], channels, *window, *counts).transpose(-3, -2)
    for i in (1, 0):
        y = _overlap_add(y, x.dim() - 1 + 2 * i, image[i], step[i], padding[i], dilation[i])
    return y.to(x.dtype).contiguous()
