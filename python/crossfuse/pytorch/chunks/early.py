"""Computing the gradients of a region during the forward, while each chunk's logits are at hand.

That takes three products, as eager does, where computing the logits again would take four. It is
possible if the gradients are linear in one number that only the backward knows, such as the loss's
own gradient. The forward takes that *scale* to be 1, and the backward multiplies by it.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.chunks.body import Body, Operand, Role
from crossfuse.pytorch.chunks.region import Region, is_zero
from crossfuse.pytorch.graphs import add_call, ancestors, descendants, traced, traced_tensors
from crossfuse.pytorch.operators import is_draw, overloads
from crossfuse.pytorch.translate.ops import TRANSLATIONS

aten = torch.ops.aten
_LINEAR_IN_FIRST = frozenset(
    overloads(
        """view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze alias detach clone expand t
        transpose.int permute slice.Tensor _to_copy neg sum sum.dim_IntList mean.dim div.Tensor
        div.Scalar"""
    )
)
_LINEAR_IN_EITHER = frozenset(overloads("mul.Tensor mul.Scalar mm bmm"))
# These are linear in their terms together, which have these positions.
_TERMS = dict.fromkeys(overloads("add.Tensor sub.Tensor"), (0, 1))
_TERMS |= {aten.where.self: (1, 2), aten.masked_fill.Scalar: (0, 2)}
_TERMS |= {aten.slice_scatter.default: (0, 1), aten.scatter_add.default: (0, 3)}


@dataclass(frozen=True)
class Early:
    scale: Node
    ahead: list[Node]  # The backward's nodes that the body's inputs need, in order.
    factors: list[Node]  # Those of the inputs that are multiples of the scale.


def _is_linear(node: Node, scaled: set[Node]) -> bool:
    """With 16-bit floats, a rounding would see other values, and a small gradient would vanish."""
    positions = [i for i, x in enumerate(node.args) if isinstance(x, Node) and x in scaled]
    if node.target in _TERMS:
        terms = _TERMS[node.target]
        others = [node.args[i] for i in terms if i not in positions]
        linear = set(positions) <= set(terms) and all(map(is_zero, others))
    elif node.target in _LINEAR_IN_EITHER:
        linear = len(positions) == 1
    else:
        linear = node.target in _LINEAR_IN_FIRST and positions == [0]
    return linear and traced(node).dtype in (torch.float32, torch.float64)


def plan(region: Region, body: Body, scaled: set[Node]) -> Early | None:
    """`body` is the backward's, and `scaled` is all that depends on the results' gradients."""
    sinks = [x for x in region.sinks if internals.is_in_backward(x)]
    if not set(sinks) <= scaled or not all(_is_linear(x, scaled) for x in body.members & scaled):
        return None
    if any(map(internals.must_recompute, body.members)):  # A checkpoint asks to keep less.
        return None
    factors = [(x, operand) for x, operand in body.inputs if x and x in scaled]
    if any(operand != Operand(Role.ROWS) for _, operand in factors):
        return None
    late = descendants(set(region.sinks) - set(sinks))
    # The earliest scale is the likeliest to be 1, which gives eager's very roundings.
    for scale in reversed(_scales({x for x, _ in factors}, scaled)):
        ahead = ancestors(body.given, functools.partial(_is_backward_work, scale))
        if all(_can_go_ahead(x, late) for x in ahead):
            return Early(scale, ahead, [x for x, _ in factors])
    return None


def _scales(frontier: set[Node], scaled: set[Node]) -> list[Node]:
    """From the latest, the numbers of which all of `frontier` are multiples."""
    found = []
    while frontier:
        frontier.remove(node := max(frontier))
        meta = traced(node)
        if not frontier and meta.dim() == 0 and meta.dtype in (torch.float32, torch.float64):
            found.append(node)
        if not _is_linear(node, scaled):
            break
        frontier |= scaled.intersection(node.all_input_nodes)
    return found


def _is_backward_work(scale: Node, node: Node) -> bool:
    return node is not scale and internals.is_in_backward(node)


def _can_go_ahead(node: Node, late: set[Node]) -> bool:
    is_pure = not traced_tensors(node) or (node.target in TRANSLATIONS and not is_draw(node))
    from_forward = [x for x in node.all_input_nodes if not internals.is_in_backward(x)]
    return node.op == "call_function" and is_pure and not late.intersection(from_forward)


def copy_ahead(early: Early, graph: Graph) -> dict[Node | None, Node]:
    """Adds the nodes that stand for the backward's in the forward."""
    meta = traced(early.scale)
    placement = {"dtype": meta.dtype, "device": meta.device}
    one = graph.call_function(aten.scalar_tensor.default, (1.0,), placement)
    one.meta["val"] = meta.clone()
    copies: dict[Node | None, Node] = {early.scale: one}
    for node in early.ahead:
        copies[node] = graph.node_copy(node, lambda x: copies.get(x, x))
    return copies


def multiplier(scale: Node, factors: list[Node], by_row: bool) -> Node:
    """The scale if it is finite. Otherwise it is NaN, or 0 for rows that the loss ignores."""
    call = functools.partial(add_call, scale.graph)
    spoiled = functools.reduce(
        functools.partial(call, aten.add.Tensor), [call(aten.sub.Tensor, x, x) for x in factors]
    )
    is_finite = call(aten.eq.Scalar, call(aten.sub.Tensor, scale, scale), 0)
    otherwise = spoiled if by_row else call(aten.sum.default, spoiled)
    return call(aten.where.self, is_finite, scale, otherwise)
