"""`flex_attention` as ordinary ops on all the scores, which the compiler then never stores.

It is replaced in Dynamo's graph. There `score_mod` has not yet been traced in the query's type, so
it runs in float32 as in eager, and autograd finds the gradients, even those of captured tensors.
As in eager, a block mask means what its `mask_mod` says, and its lists of blocks are not read.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.graphs import add_call, calls_of
from crossfuse.pytorch.softmax_contract import SOFTMAX_CONTRACT
from crossfuse.pytorch.tensors import dim_order, widen

aten = torch.ops.aten
_MARK = "crossfuse_flex_attention"


def inline(module: GraphModule) -> None:
    """Also in the graphs of checkpoints and other higher-order ops."""
    for part in module.modules():
        if isinstance(part, GraphModule) and (
            nodes := calls_of(part.graph, internals.flex_attention)
        ):
            for node in nodes:
                node.target = _flex_attention
                internals.annotate(node, _MARK)
            part.recompile()


def is_part(node: Node) -> bool:
    """Whether the op came from one, or from its gradient. No library has a kernel for those."""
    return internals.is_annotated(node, _MARK)


def expand_scatters(joint: Graph) -> None:
    """The gradient of a captured tensor that `score_mod` indexes comes from an op of flex's own."""
    for node in calls_of(joint, torch.ops.flex_lib.zeros_and_scatter.default):
        shape, indices, terms = node.args
        node.target, node.args = aten.sum.default, (terms,)
        if indices:
            with joint.inserting_before(node):
                zeros = add_call(joint, aten.new_zeros.default, terms, shape)
            zeros.meta = node.meta | zeros.meta
            node.target, node.args = aten.index_put.default, (zeros, indices, terms, True)


def _for_each_score(function: Callable[..., Tensor], scores: int, captured: int) -> Any:
    """`function` takes that many scores, a position along each of four dims, and then captures."""
    for dim in reversed(range(4)):
        positions = (0 if d == dim else None for d in range(4))
        function = torch.vmap(function, (*[0] * scores, *positions, *[None] * captured))
    return function


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    batch, heads = query.shape[:2]
    return x[:, :, None].expand(batch, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


class _Scores(torch.autograd.Function):  # type: ignore[misc]
    """As in eager, their gradient is rounded to the queries' type before it is multiplied."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor) -> Tensor:
        ctx.save_for_backward(query, key)
        wide = widen(query)
        return wide @ key.to(wide.dtype).mT

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        query, key = ctx.saved_tensors
        rounded = gradients[0].to(query.dtype)
        with torch.autocast(query.device.type, enabled=False):
            return rounded @ key.to(query.dtype), (rounded.mT @ query).to(key.dtype)


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    of_score_mod: tuple[Any, ...] = (),
    of_mask_mod: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's log-sum-exp and maximum in base 2."""
    device = query.device
    if torch.is_autocast_enabled(device.type):
        narrow = torch.get_autocast_dtype(device.type)
        query, key, value = (
            x if x.dtype == torch.float64 else x.to(narrow) for x in (query, key, value)
        )
    with torch.autocast(device.type, enabled=False):
        scores = _Scores.apply(query, _for_each_head(key, query)) * scale
        wide = scores.dtype
        positions = [torch.arange(size, device=device) for size in scores.shape]
        with internals.TransformGetItemToIndex():
            keep = _for_each_score(block_mask[-1], 0, len(of_mask_mod))(*positions, *of_mask_mod)
            if scores.requires_grad:  # A masked score gets none, even if its derivative is NaN.
                scores = torch.where(keep, scores, scores.detach())
            modify = _for_each_score(score_mod, 1, len(of_score_mod))
            scores = torch.where(keep, modify(scores, *positions, *of_score_mod), -math.inf)
        scores = scores.to(wide)
        mixed, log_sum_exp = SOFTMAX_CONTRACT(scores, _for_each_head(value, query).to(query.dtype))
        order = [*(dim for dim in dim_order(query) if dim != 3), 3]
        output = torch.empty_permuted(mixed.shape, order, dtype=query.dtype, device=device)
        return (
            output.copy_(mixed),
            log_sum_exp / math.log(2),
            scores.detach().amax(-1) / math.log(2),
        )
