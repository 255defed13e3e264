"""Scaled dot-product attention and its backward, as operators that any device can generate.

PyTorch's own fused operators for GPUs return state that only their library can read, and each
takes only some operands. These two mean what the CPU's do.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from crossfuse.pytorch.operators import library
from crossfuse.pytorch.tensors import widen


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return widen(x).repeat_interleave(query.shape[1] // x.shape[1], 1)


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = widen(query) @ _for_each_head(key, query).mT * _scale(query, scale)
    if mask is not None:
        scores = scores + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores


def _scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _in_pytorch(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    with torch.autocast(query.device.type, enabled=False):
        scores = _scores(query, key, *options)
        output = torch.ops.aten._safe_softmax(scores, -1) @ _for_each_head(value, query)
    log_sum_exp = scores.logsumexp(-1)
    log_sum_exp = log_sum_exp.masked_fill(log_sum_exp == -math.inf, 0)
    return output.to(query.dtype).contiguous(), log_sum_exp.contiguous()


def _shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, wide = query.shape[:-1], torch.promote_types(query.dtype, torch.float32)
    return query.new_empty((*rows, value.shape[-1])), query.new_empty(rows, dtype=wide)


def _backward_in_pytorch(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    output, log_sum_exp, *options = rest
    weights = (_scores(query, key, *options) - log_sum_exp[..., None]).exp()
    gradient = widen(gradient)
    mean = (gradient * output).sum(-1, keepdim=True)
    of_weights = gradient @ _for_each_head(value, query).mT
    of_scores = weights * (of_weights - mean) * _scale(query, options[-1])
    shared = of_scores.mT @ widen(query), weights.mT @ gradient
    of_key, of_value = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in shared)
    of_query = of_scores @ _for_each_head(key, query)
    return tuple(x.to(query.dtype).contiguous() for x in (of_query, of_key, of_value))


def _backward_shapes(_: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in operands[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *ATTENTION_BACKWARD(gradient, *ctx.saved_tensors, *ctx.options), None, None, None


_OPERANDS = "Tensor query, Tensor key, Tensor value"
_OPTIONS = "Tensor? attn_mask, bool is_causal, float? scale"
library.define(f"attention({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor)")
library.impl("attention", _in_pytorch, "CompositeExplicitAutograd")
library.impl("attention", _shapes, "Meta")
library.define(
    f"attention_backward(Tensor grad_out, {_OPERANDS}, Tensor out, Tensor logsumexp, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor)"
)
library.impl("attention_backward", _backward_in_pytorch, "CompositeExplicitAutograd")
library.impl("attention_backward", _backward_shapes, "Meta")
# Of [batch, heads, length, width]. It gives the output, and a log-sum-exp that is 0 in masked rows.
ATTENTION = torch.ops.crossfuse.attention.default
ATTENTION_BACKWARD = torch.ops.crossfuse.attention_backward.default
torch.library.register_autograd(ATTENTION, _backward, setup_context=_save, lib=library)
