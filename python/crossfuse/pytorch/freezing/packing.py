"""Laying out a product's frozen weight as the CPU reads it fastest: along the summed dim.

    mm(x, w)    ->    mm(x, t(clone(t(w))))

The copy costs as many bytes as the weight, so the cut takes it wherever it takes the weight.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.fx import Node

from crossfuse.pytorch.graphs import add_call, traced

aten = torch.ops.aten
_WEIGHT_POSITIONS = {aten.mm.default: 1, aten.addmm.default: 2}
_LEAST_SIDE = 32  # The layout of a thinner matrix makes no difference.


class Proposal(NamedTuple):
    weight: Node
    copy: Node
    packed: Node  # The view of the copy that stands for the weight.


def propose(constants: list[Node]) -> list[Proposal]:
    known, proposals = set(constants), []
    for weight in constants:
        products = [
            x
            for x in weight.users
            if x.target in _WEIGHT_POSITIONS and x not in known
            if x.args[_WEIGHT_POSITIONS[x.target]] is weight
        ]
        meta, graph = traced(weight), weight.graph
        if not products or meta.stride(0) <= 1 or min(meta.shape) < _LEAST_SIDE:
            continue
        with graph.inserting_before(min(products)):
            copy = add_call(graph, aten.t.default, weight)
            copy = add_call(graph, aten.clone.default, copy, memory_format=torch.contiguous_format)
            proposals.append(Proposal(weight, copy, add_call(graph, aten.t.default, copy)))
        for product in products:
            product.update_arg(_WEIGHT_POSITIONS[product.target], proposals[-1].packed)
    return proposals


def withdraw(proposals: list[Proposal]) -> None:
    """For the copies that would be made on each call."""
    for weight, copy, packed in proposals:
        packed.replace_all_uses_with(weight)
        for node in (packed, copy, copy.args[0]):
            weight.graph.erase_node(node)
