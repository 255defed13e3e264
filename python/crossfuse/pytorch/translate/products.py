"""Deciding, for each product and convolution, whether it is translated or left to PyTorch."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch.fx import Node

from crossfuse._native import DType
from crossfuse._products import Chooser
from crossfuse._profile import Product
from crossfuse.pytorch.graphs import ancestors, traced, traced_tensors
from crossfuse.pytorch.operators import (
    PACKED_PRODUCTS,
    name_of,
    named_arguments,
    overloads,
    packet_of,
)
from crossfuse.pytorch.tensors import DTYPES, HIGHEST, NARROW_FLOATS, hint, obstacle
from crossfuse.pytorch.torch_internals import out_dtype
from crossfuse.pytorch.trace import flex_attention
from crossfuse.pytorch.translate import chains
from crossfuse.pytorch.translate.ops import attention

aten = torch.ops.aten
_INT4 = overloads("_weight_int4pack_mm_for_cpu")
_PLAIN = overloads("mm mm.dtype bmm bmm.dtype mv dot vdot _int_mm _weight_int8pack_mm") + _INT4
_ADDING = overloads("addmm addmm.dtype baddbmm baddbmm.dtype addbmm addmv")
_CONVOLUTIONS = overloads("convolution _convolution convolution_backward")
# In 16 bits these round along the way, and where they do depends on the library's path.
_ROUND_EARLY = overloads("addbmm addmv")
_CODES = torch.int8, torch.uint8, torch.int32


def _left_operand(node: Node) -> Any:
    """As traced, or None if the node is no matrix product."""
    if node.target is out_dtype:
        return traced(node.args[2]) if node.args[0] is aten.mm.default else None
    if node.target in _PLAIN or node.target in _ADDING:
        return traced(node.args[node.target in _ADDING])
    return None


def _objection(node: Node, left: torch.Tensor) -> str | None:
    """Why only eager's kernel gives eager's result."""
    if reason := obstacle(left):
        return reason
    if node.target in _ROUND_EARLY and DTYPES[left.dtype] in NARROW_FLOATS:
        return "eager rounds its partial results"
    alpha, beta = (node.kwargs.get(name, 1) for name in ("alpha", "beta"))
    if not isinstance(alpha, int | float) or not isinstance(beta, int | float):
        return "alpha or beta is no constant real number"
    # Some of eager's kernels skip the product then, with any NaN in it, and others do not.
    if abs(alpha) < torch.finfo(torch.float32).tiny or not math.isfinite(alpha):
        return "alpha is zero or not finite"
    return None


def _convolution(node: Node, chooser: Chooser) -> Product:
    """Its sizes are those of one group's product, with the pixels as rows."""
    named = named_arguments(node.target, node.args, node.kwargs)
    x, weight = traced(named["input"]), traced(named["weight"])
    narrow = x if named["transposed"] else traced(named.get("grad_output", node))
    groups, gradient = named["groups"], "grad_output" in named
    sizes = (
        hint(narrow.shape[0] * math.prod(narrow.shape[2:])),
        hint(weight.shape[0] // groups) if isinstance(groups, int) else None,
        hint(math.prod(weight.shape[1:])),
    )
    if reason := obstacle(x):
        generated = False
    elif not x.is_floating_point() or weight.dtype != x.dtype or weight.dim() != x.dim():
        generated, reason = False, "its operands are not floats of one type and rank"
    elif any(hint(size) == 0 for size in (*x.shape[1:], *weight.shape)):
        generated, reason = False, "it has no channels or no pixels"
    elif (
        (gradient or named["transposed"])
        and DTYPES[x.dtype] in NARROW_FLOATS
        and chooser.preference == "auto"
    ):
        generated, reason = False, "eager rounds its partial results"
    else:
        rows, columns = (HIGHEST if size is None else size for size in sizes[:2])
        generated, reason = chooser.choose(
            DTYPES[x.dtype], rows, columns, convolution=True, convolution_gradient=gradient
        )
    type_name = str(x.dtype).removeprefix("torch.")
    return Product(name_of(node.target), type_name, *sizes, generated, reason)


def _is_dequantized(node: Node) -> bool:
    """Whether its larger operand is computed from integers that hold up to eight elements each."""
    weight = max(node.all_input_nodes, key=chains.elements)
    least = chains.elements(weight) // 8

    def leads_there(x: Node) -> bool:
        passes = x.op != "call_function" or (chains.is_translated(x) and _left_operand(x) is None)
        return passes and chains.elements(x) >= least

    sources = [x for x in ancestors([weight], leads_there) if x.op != "call_function"]
    return any(x.dtype in _CODES for x in traced_tensors(*sources))


def choose_all(nodes: list[Node], chooser: Chooser) -> dict[Node, Product]:
    """For the products among the nodes. The two ends of attention go the same way."""
    chosen = {node: product for node in nodes if (product := choose(node, chooser))}
    if all(product.generated for product in chosen.values()):
        return chosen
    calls = (x for x in nodes if x.op == "call_function" and x not in chosen)
    chained = chains.find_chained([*chosen], set(filter(chains.is_translated, calls)))
    return chosen | {x: product for x in chained if (product := choose(x, chooser, scores=True))}


def choose(node: Node, chooser: Chooser, *, scores: bool = False) -> Product | None:
    """None if it is no matrix product and no convolution. `scores` says that it is in a chain."""
    if node in chooser.verdicts:
        chooser = dataclasses.replace(chooser, verdict=chooser.verdicts[node])
    if node.target in _CONVOLUTIONS:
        return _convolution(node, chooser)
    if product := attention.choose(node, chooser):
        return product
    left, result = _left_operand(node), traced(node)
    if not isinstance(left, torch.Tensor) or not isinstance(result, torch.Tensor):
        return None
    m = left.shape[-2] if left.dim() > 1 else 1
    n = result.shape[-1] if result.dim() > 1 else 1
    sizes = hint(m), hint(n), hint(left.shape[-1])
    if reason := _objection(node, left):
        generated = False
    else:
        dtype = DType.f32 if node.target in _INT4 else DTYPES[left.dtype]
        rows, columns = (HIGHEST if size is None else size for size in sizes[:2])
        tuned = packet_of(node.target) not in PACKED_PRODUCTS
        tuned = tuned and not flex_attention.is_part(node)
        generated, reason = chooser.choose(
            dtype, rows, columns, tuned, dequantized=_is_dequantized(node), scores=scores
        )
    type_name = str(left.dtype).removeprefix("torch.")
    return Product(name_of(node.target), type_name, *sizes, generated, reason)
