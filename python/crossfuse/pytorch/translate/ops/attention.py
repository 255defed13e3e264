"""`scaled_dot_product_attention` and its backward: the CPU's operators, and ours for GPUs.

The log-sum-exp follows eager's convention, so either direction may be left to PyTorch. With
dropout, another width for the values or a mask that needs a gradient, PyTorch writes attention out
as ops, and this module sees none of it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from crossfuse._native import DType, Value
from crossfuse._products import Chooser
from crossfuse._profile import Product
from crossfuse.pytorch.fused_attention import ATTENTION, ATTENTION_BACKWARD
from crossfuse.pytorch.graphs import traced
from crossfuse.pytorch.operators import CPU_ATTENTION, name_of, named_arguments, packet_of
from crossfuse.pytorch.softmax_contract import SOFTMAX_CONTRACT
from crossfuse.pytorch.tensors import DTYPES, HIGHEST, hint, obstacle, widened
from crossfuse.pytorch.translate.context import TRANSLATIONS, Context, Translation, translates
from crossfuse.pytorch.translate.values import Tensor

aten = torch.ops.aten
_OURS = ATTENTION, ATTENTION_BACKWARD


def _additive_mask(cx: Context, mask: Tensor, query: Tensor, key: Tensor) -> Value:
    """PyTorch turns a boolean mask into 0 and -inf first. That is repeated for each score here,
    so that only the booleans are read."""
    wide, shape = widened(query.dtype), [*query.meta.shape[:-1], key.meta.shape[-2]]
    if mask.dtype == DType.bool:
        kept, masked = (cx.cast(x, wide) for x in (0.0, -math.inf))
        return cx.g.apply("select", cx.operand(mask, mask.dtype, shape), kept, masked)
    source: Node | None = cx.node.kwargs.get("attn_mask")
    if source is not None and source.target is aten.where.self:
        keep, *choices = map(cx.builder.python.values.__getitem__, source.all_input_nodes)
        numbers = [x for x in choices if isinstance(x, Tensor) and not x.rank]
        if isinstance(keep, Tensor) and [x.dtype for x in numbers] == [mask.dtype] * 2:
            condition = cx.operand(keep, keep.dtype, shape)
            return cx.g.apply("select", condition, *(cx.cast(x, wide) for x in numbers))
    return cx.operand(mask, wide, shape)


def _options(cx: Context, given: dict[str, Any]) -> dict[str, Any]:
    mask, scale = given.get("attn_mask"), given.get("scale")
    return {
        "mask": mask and _additive_mask(cx, mask, given["query"], given["key"]),
        "diagonal": 0 if given.get("is_causal") else None,
        "scale": scale,
    }


def _objection(given: dict[str, Any]) -> str | None:
    """Why only eager's kernel gives eager's result, or its error."""
    query, key, value = (traced(given[name]) for name in ("query", "key", "value"))
    mask, scale = given.get("attn_mask"), given.get("scale")
    if reason := obstacle(query):
        return reason
    if any(x.dim() != 4 or x.dtype != query.dtype for x in (query, key, value)):
        return "its operands are not of one type and of rank 4"
    if given.get("dropout_p", 0) != 0 or hint(query.shape[-1]) != hint(value.shape[-1]):
        return "eager's kernel takes no dropout, and only one width"
    if mask is not None and (
        traced(mask).dtype not in (query.dtype, torch.float32) or traced(mask).dim() not in (2, 4)
    ):
        return "eager's kernel takes no such mask"
    if not isinstance(scale, float | int | None):
        return "the scale is no constant"
    # Eager multiplies the masked scores too.
    if given.get("is_causal") and scale is not None and not 0 < scale < math.inf:
        return "it is causal, and the scale is no positive number"
    return None


def choose(node: Node, chooser: Chooser) -> Product | None:
    """None if the node is no attention. The sizes are those of one head's product."""
    if node.target is SOFTMAX_CONTRACT:
        scores, left = map(traced, node.args)
        shape, reason = (scores.shape[-2], left.shape[-1], left.shape[-2]), obstacle(left)
    elif (is_ours := node.target in _OURS) or packet_of(node.target) in CPU_ATTENTION:
        given = named_arguments(node.target, node.args, node.kwargs)
        left, key = traced(given["query"]), traced(given["key"])
        shape = left.shape[-2], key.shape[-2], left.shape[-1]
        reason = obstacle(left) if is_ours else _objection(given)
    else:
        return None
    (m, n, k), generated = map(hint, shape), False
    if reason is None:
        rows, columns = (HIGHEST if size is None else size for size in (m, n))
        generated, reason = chooser.choose(
            DTYPES[left.dtype], rows, columns, tuned=node.target is not SOFTMAX_CONTRACT
        )
    type_name = str(left.dtype).removeprefix("torch.")
    return Product(name_of(node.target), type_name, m, n, k, generated, reason)


@translates("_scaled_dot_product_flash_attention_for_cpu")
def attention(cx: Context, *args: Any, **kwargs: Any) -> list[Value]:
    g, given = cx.g, named_arguments(cx.node.target, args, kwargs)
    operands = (given[name].value for name in ("query", "key", "value"))
    output, log_sum_exp = g.attention(*operands, **_options(cx, given))
    is_masked = g.apply("eq", log_sum_exp, -math.inf)
    return [output, g.apply("select", is_masked, 0, log_sum_exp)]


@translates("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(cx: Context, *args: Any, **kwargs: Any) -> list[Value]:
    given = named_arguments(cx.node.target, args, kwargs)
    names = "grad_out", "query", "key", "value", "out", "logsumexp"
    return cx.g.attention_backward(*(given[name].value for name in names), **_options(cx, given))


def _softmax_contract(cx: Context, scores: Tensor, values: Tensor) -> tuple[Value, Value]:
    return cx.g.softmax_contract(scores.value, values.value, values.rank - 2)


TRANSLATIONS[ATTENTION] = Translation(attention, view=False)
TRANSLATIONS[ATTENTION_BACKWARD] = Translation(attention_backward, view=False)
TRANSLATIONS[SOFTMAX_CONTRACT] = Translation(_softmax_contract, view=False)
