"""The single op that `nn.TransformerEncoderLayer` calls in evaluation."""

from __future__ import annotations

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

_KEY_PADDING = 1  # The type of a mask of the form [batch, keys].


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Any:
    """A mask hides the scores where it is not zero, even if it is a float."""
    if not x.is_cpu or x.dim() != 3:  # A GPU's kernel has a fused attention, and another gelu.
        return NotImplemented

    def attend(x: Tensor) -> Tensor:
        projected = F.linear(x, qkv_weight) + qkv_bias
        query, key, value = projected.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (query * x.new_full((), 1 / math.sqrt(width // heads))) @ key.mT
        if mask is not None:
            hidden = mask[:, None, None] if mask_type == _KEY_PADDING and mask.dim() == 2 else mask
            scores = scores.masked_fill(hidden != 0, -math.inf)
        mixed = scores.softmax(-1) @ value
        return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    blocks = (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)
    for block, scale, shift in blocks:
        if norm_first:
            x = block(F.layer_norm(x, [width], scale, shift, epsilon)) + x
        else:
            x = F.layer_norm(block(x) + x, [width], scale, shift, epsilon)
    return x
