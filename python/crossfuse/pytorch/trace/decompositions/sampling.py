"""Draws from rows of weights."""

from __future__ import annotations

from typing import Any

import torch

from crossfuse.pytorch.operators import CHECK


def multinomial(
    weights: torch.Tensor, count: int, replacement: bool = False, *, generator: Any = None
) -> Any:
    """Each class waits an exponential time at its own rate, and the first to arrive are drawn.

    With replacement, uniform numbers are looked up among the running sums instead.
    """
    is_valid = weights.is_floating_point() and weights.dim() in (1, 2) and weights.shape[-1] > 0
    if generator is not None or not is_valid or count < 1:
        return NotImplemented
    x = weights.to(torch.promote_types(weights.dtype, torch.float32))
    CHECK(
        (x >= 0) & (x < torch.inf), "probability tensor contains either `inf`, `nan` or element < 0"
    )
    peak = x.amax(-1, keepdim=True)
    CHECK(peak > 0, "invalid multinomial distribution (sum of probabilities <= 0)")
    if replacement and count > 1:
        sums = (x.double() / peak).cumsum(-1)
        drawn = torch.rand(*x.shape[:-1], count, dtype=sums.dtype, device=x.device)
        # From (0, 1], a draw can fall neither on a class without weight nor past the end.
        return torch.searchsorted(sums, (1 - drawn) * sums[..., -1:])
    wait = -torch.log1p(-torch.rand_like(x))
    speed = torch.where(x > 0, x / peak / wait, -1)
    return speed.argmax(-1, keepdim=True) if count == 1 else speed.topk(count).indices
