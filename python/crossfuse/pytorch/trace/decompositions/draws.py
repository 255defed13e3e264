"""Random ops, as comparisons with uniform numbers."""

from __future__ import annotations

from typing import Any

import torch

from crossfuse.pytorch.operators import CHECK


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
