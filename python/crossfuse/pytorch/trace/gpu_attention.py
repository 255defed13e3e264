"""Takes `scaled_dot_product_attention` from PyTorch's libraries, where a GPU is to generate it.

It is replaced in Dynamo's graph, before PyTorch picks one of its own kernels or writes it out in
float32 with a copy of the cache for each head. Dynamo has by then checked the arguments.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.fused_attention import ATTENTION
from crossfuse.pytorch.graphs import Untranslatable, calls_of
from crossfuse.pytorch.operators import named_arguments
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.run.target import DEVICE_TYPES, target_of
from crossfuse.pytorch.tensors import DTYPES, dim_order, hint, obstacle

_SDPA = torch.ops.aten.scaled_dot_product_attention.default


def replace(module: GraphModule, options: Options) -> None:
    """Also in the graphs of checkpoints and other higher-order ops."""
    for part in module.modules():
        if not isinstance(part, GraphModule):
            continue
        calls = calls_of(part.graph, torch.nn.functional.scaled_dot_product_attention)
        nodes = [node for node in calls if _is_generated(node, options)]
        for node in nodes:
            given, result = _arguments(node), internals.example_value(node)
            operands = (given.get(name) for name in ("query", "key", "value", "attn_mask"))
            node.target, node.kwargs = _attention, {}
            node.args = (
                *operands,
                given.get("is_causal", False),
                given.get("scale"),
                result.dtype,
                tuple(dim_order(result)),
            )
        if nodes:
            part.recompile()


def _arguments(node: Node) -> dict[str, Any]:
    return named_arguments(_SDPA, node.args, node.kwargs)


def _is_generated(node: Node, options: Options) -> bool:
    given: Any = map_arg(_arguments(node), internals.example_value)
    query, key, value = operands = [given[name] for name in ("query", "key", "value")]
    mask, scale, result = given.get("attn_mask"), given.get("scale"), internals.example_value(node)
    tensors = operands if mask is None else [*operands, mask]
    if (
        query.is_cpu
        or query.device.type not in DEVICE_TYPES
        or any(internals.is_traceable_wrapper_subclass(x) or obstacle(x) for x in tensors)
        or not all(map(internals.has_storage, tensors))  # As under vmap.
        or any(x.dim() != 4 or not all(map(hint, x.shape)) for x in operands)
        or not isinstance(given.get("dropout_p", 0), int | float)
        or given.get("dropout_p", 0) != 0
        or not isinstance(given.get("is_causal", False), bool)
        or not (scale is None or (isinstance(scale, float) and 0 < scale < float("inf")))
        or (mask is not None and (mask.requires_grad or given.get("is_causal")))
    ):
        return False
    # PyTorch would broadcast any other sizes.
    batch, heads = (internals.formula(size) for size in key.shape[:2])
    if [internals.formula(x.shape[0]) for x in (query, value)] != [batch, batch]:
        return False
    if internals.formula(value.shape[1]) != heads or hint(result.shape[1]) != hint(query.shape[1]):
        return False
    try:
        chooser = target_of(query.device, options.device).products(options.products)
    except Untranslatable:
        return False
    queries, keys = (hint(x.shape[2]) or 0 for x in (query, key))
    return chooser.choose(DTYPES[result.dtype], queries, keys)[0]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    dtype: torch.dtype,
    order: tuple[int, ...],
) -> Tensor:
    """The result has the type that autocast gave it, and the layout of PyTorch's kernel."""
    if (
        mask is not None
        and mask.is_floating_point()
        and torch.is_autocast_enabled(mask.device.type)
    ):
        mask = mask.to(dtype)
    operands = (x.to(dtype) for x in (query, key, value))
    output: Tensor = ATTENTION(*operands, mask, is_causal, scale)[0]
    laid_out = torch.empty_permuted(output.shape, order, dtype=dtype, device=output.device)
    return laid_out.copy_(output)
