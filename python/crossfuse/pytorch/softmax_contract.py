"""The graph's softmax contraction, as an operator of PyTorch's with its derivative."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from crossfuse.pytorch.operators import library


def _weights(scores: Tensor, log_sum_exp: Tensor) -> Tensor:
    return (scores - log_sum_exp.masked_fill(log_sum_exp == -math.inf, 0)[..., None]).exp()


def _in_pytorch(scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    weights = torch.ops.aten._safe_softmax(scores, -1).to(values.dtype)
    return (weights @ values).to(scores.dtype).contiguous(), scores.logsumexp(-1).contiguous()


def _shapes(scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    rows = scores.shape[:-1]
    return scores.new_empty((*rows, values.shape[-1])), scores.new_empty(rows)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _backward(ctx: Any, of_output: Tensor, of_log_sum_exp: Tensor) -> tuple[Tensor, Tensor]:
    scores, values, output, log_sum_exp = ctx.saved_tensors
    with torch.autocast(scores.device.type, enabled=False):
        weights = _weights(scores, log_sum_exp)
        mean = (of_output * output).sum(-1) - of_log_sum_exp
        of_scores = weights * (of_output @ values.to(scores.dtype).mT - mean[..., None])
        return of_scores, weights.to(values.dtype).mT @ of_output.to(values.dtype)


library.define("softmax_contract(Tensor scores, Tensor values) -> (Tensor, Tensor)")
library.impl("softmax_contract", _in_pytorch, "CompositeExplicitAutograd")
library.impl("softmax_contract", _shapes, "Meta")
# Of [..., q, j] and [..., j, e]. It gives the output and the log-sum-exp, in the scores' type.
SOFTMAX_CONTRACT = torch.ops.crossfuse.softmax_contract.default
torch.library.register_autograd(SOFTMAX_CONTRACT, _backward, setup_context=_save, lib=library)
