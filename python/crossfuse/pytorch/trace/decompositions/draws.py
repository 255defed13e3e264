"""Random ops, as functions of uniform and normal numbers."""

from __future__ import annotations

from typing import Any

import torch

from crossfuse.pytorch.operators import CHECK
from crossfuse.pytorch.torch_internals import get_computation_dtype


def bernoulli(x: torch.Tensor, chance: Any = None, *, generator: Any = None) -> Any:
    if generator is not None:
        return NotImplemented
    chance = x if chance is None else chance
    if isinstance(chance, torch.Tensor):
        CHECK((chance >= 0) & (chance <= 1), "a probability is not between 0 and 1")
    return (torch.rand_like(x, dtype=torch.float32) < chance).to(x.dtype)


def dropout(x: torch.Tensor, chance: float, train: bool | None) -> tuple[torch.Tensor, ...]:
    """In pieces, so that a backward which has the mask can compute the result again."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand_like(x, dtype=torch.float32) < 1 - chance
    # A product, where a selection would hide a dropped NaN that eager shows.
    return x * kept * (1 / (1 - chance) if chance != 1 else 0.0), kept


def _is_plain(x: torch.Tensor, generator: Any) -> bool:
    return generator is None and x.is_floating_point()


def _wide_like(draw: Any, x: torch.Tensor) -> torch.Tensor:
    return draw(x, dtype=get_computation_dtype(x.dtype))


def uniform(x: torch.Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Any:
    if not _is_plain(x, generator):
        return NotImplemented
    value = (_wide_like(torch.rand_like, x) * (high - low) + low).to(x.dtype)
    return torch.where(value == high, low, value)  # Rounding can reach the end, which is left out.


def normal(x: torch.Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Any:
    if not _is_plain(x, generator):
        return NotImplemented
    return (_wide_like(torch.randn_like, x) * std + mean).to(x.dtype)


def exponential(x: torch.Tensor, rate: float = 1, *, generator: Any = None) -> Any:
    """It is never 0, since samplers divide by it."""
    if not _is_plain(x, generator):
        return NotImplemented
    draws = _wide_like(torch.rand_like, x)
    value = -(-draws.clamp(min=torch.finfo(draws.dtype).eps / 4)).log1p() / rate
    return value.to(x.dtype)
