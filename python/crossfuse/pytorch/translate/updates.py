"""Finds the ops through which a functional graph spells a write to part of an input."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from crossfuse.pytorch.operators import packet_of, packets
from crossfuse.pytorch.translate.context import shares_memory

# Each replaces a view of its first argument by its second.
_PUTTING_BACK = packets("slice_scatter select_scatter diagonal_scatter as_strided_scatter")
_SCATTERS = _PUTTING_BACK | packets(
    """index_copy index_put _unsafe_index_put index_add index_fill scatter scatter_add
    scatter_reduce"""
)


def written_back(graph: Graph) -> set[Node]:
    """The scatters that start from an input's elements, and whose results end up in that input."""
    origins: dict[Node, Node] = {}
    for node in graph.nodes:
        derives = packet_of(node.target) in _SCATTERS or shares_memory(node.target)
        if node.op == "placeholder":
            origins[node] = node
        elif derives and node.args[0] in origins:
            origins[node] = origins[node.args[0]]
    updates = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    pending = [x.args[1] for x in updates if origins.get(x.args[1]) is x.args[0]]
    reached = set()
    while pending:
        if (node := pending.pop()).op != "placeholder" and node not in reached:
            reached.add(node)
            parts = node.args[: 2 if packet_of(node.target) in _PUTTING_BACK else 1]
            pending += [x for x in parts if origins.get(x) is origins[node]]
    return {node for node in reached if packet_of(node.target) in _SCATTERS}
