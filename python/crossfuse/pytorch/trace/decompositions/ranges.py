"""Evenly spaced numbers. Eager converts the ends to the result's type first."""

from __future__ import annotations

import math
from typing import Any

import torch

from crossfuse.pytorch.tensors import widen


def _converted(end: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    if isinstance(end, torch.Tensor):
        return end.to(device=device, dtype=dtype)
    return torch.full((), end, dtype=dtype, device=device)


def _spaced(first: torch.Tensor, last: torch.Tensor, step: torch.Tensor, count: int) -> Any:
    """The first half is counted up from one end, and the rest down from the other."""
    places = torch.arange(count, device=step.device)
    lower = places < count // 2
    offsets = torch.where(lower, places, places - (count - 1)).to(step.dtype)
    origins = torch.where(lower, first, last).to(step.dtype)
    return torch.ops.prims.fma(step.expand(count), offsets, origins)


def _ends(start: Any, end: Any, count: int, settings: dict[str, Any]) -> list[torch.Tensor] | None:
    dtype = settings.get("dtype") or torch.get_default_dtype()
    if count < 2 or dtype == torch.bool or settings.get("pin_memory"):
        return None
    if any(isinstance(x, complex) for x in (start, end)):
        return None
    # Eager would refuse a tensor's number that an integer cannot hold.
    if not dtype.is_floating_point and any(isinstance(x, torch.Tensor) for x in (start, end)):
        return None
    return [_converted(x, dtype, settings.get("device")) for x in (start, end)]


def _step(span: torch.Tensor, count: int) -> torch.Tensor:
    return span / torch.full((), count - 1, device=span.device).to(span.dtype)


def _wide(x: torch.Tensor) -> torch.Tensor:
    if x.is_floating_point():
        return widen(x)
    return x.double() if x.is_cpu else x.float()


def linspace(start: Any, end: Any, count: int, **settings: Any) -> Any:
    if count < 2 and not isinstance(start, torch.Tensor | complex):
        return torch.full((count,), start, **_with_dtype(settings))
    if not (ends := _ends(start, end, count, settings)):
        return NotImplemented
    first, last = map(_wide, ends)
    return _spaced(first, last, _step(last - first, count), count).to(ends[0].dtype)


def logspace(start: Any, end: Any, count: int, base: float = 10.0, **settings: Any) -> Any:
    ends = _ends(start, end, count, settings)
    # For integers, the last bit of eager's power decides the result.
    if not ends or not ends[0].is_floating_point():
        return NotImplemented
    first, last = ends
    span = (last - first).double() if first.is_cpu else last - first
    return (base ** _spaced(first, last, _step(span, count), count)).to(first.dtype)


def hann_window(count: int, periodic: bool = True, **settings: Any) -> Any:
    settings = _with_dtype(settings)
    if count < 2:
        return torch.ones(count, **settings)
    step = torch.full((), 2 * math.pi / (count if periodic else count - 1), **settings)
    return (torch.arange(count, **settings) * step).cos() * -0.5 + 0.5


def _with_dtype(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {"dtype": settings.get("dtype") or torch.get_default_dtype()}


def kaiser_window(count: int, periodic: bool = True, beta: float = 12.0, **settings: Any) -> Any:
    settings = _with_dtype(settings)
    if count < 2:
        return torch.ones(count, **settings)
    half = (count if periodic else count - 1) / 2
    places = (widen(torch.arange(count, **settings)) - half) / half
    heights = (beta * (1 - places * places).abs().sqrt()).i0()
    return (heights / heights.new_full((), beta).i0()).to(settings["dtype"])
