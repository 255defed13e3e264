"""Cutting a graph where it learns a size from data, so that what follows can be fused too.

A plan needs every size before it starts. Each subgraph ends with the op that first holds a size,
which counts.py makes an `item` where it can. The next takes the new sizes as arguments.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from crossfuse.pytorch.graphs import BoxedFunction, arguments_of, traced_tensors, updated_within
from crossfuse.pytorch.operators import is_pending_collective
from crossfuse.pytorch.tensors import storage_of
from crossfuse.pytorch.torch_internals import formula, tree_leaves


@dataclass(frozen=True)
class Subgraph:
    """The last returns the graph's outputs, and any other its `results`."""

    module: GraphModule
    inputs: list[Node]  # Of the whole graph, like the two below.
    results: list[Node]
    dropped: list[Node]  # The inputs that no later subgraph takes.


def _sources_of_sizes(nodes: list[Node]) -> set[Node]:
    """The nodes that first hold a size of a tensor which a kernel might work on."""
    shaping: set[Any] = set()
    for node in nodes:
        if isinstance(meta := node.meta.get("val"), torch.Tensor) and meta.layout == torch.strided:
            shaping |= set(free_unbacked_symbols([*meta.shape, *meta.stride()]))
    sources = set()
    for node in nodes:
        traced = tree_leaves(node.meta.get("val"))
        holders = [x for x in traced if isinstance(x, torch.Tensor | torch.SymInt)]
        if new := shaping & set(free_unbacked_symbols(holders)):
            shaping -= new
            if node.op == "call_function":
                sources.add(node)
    return sources


def _can_be_cut(module: GraphModule, part_of: dict[Node, int]) -> bool:
    """Across a cut, nothing would keep a view of an input from its update, or await a result."""
    updated = set(map(storage_of, updated_within(module.graph)))
    last = part_of[module.graph.output_node()]
    for node, part in part_of.items():
        is_shared = updated & set(map(storage_of, traced_tensors(node))) and 0 <= part < last
        crosses = node.target is torch.ops.aten.copy_.default or any(
            part_of[user] > part for user in node.users
        )
        if is_pending_collective(node.target) or (is_shared and crosses):
            return False
    return True


def split(module: GraphModule) -> list[Subgraph]:
    """No subgraphs if the graph is to run whole."""
    nodes = list(module.graph.nodes)
    ends = _sources_of_sizes(nodes)
    if not ends:
        return []

    part_of: dict[Node, int] = {}
    current = 0
    for node in nodes:
        if node.target is operator.getitem and node.args[0].op == "call_function":
            part_of[node] = part_of[node.args[0]]
        else:
            part_of[node] = -1 if node.op == "placeholder" else current
        current += node in ends
    return cut(module, part_of) if _can_be_cut(module, part_of) else []


def cut(module: GraphModule, part_of: dict[Node, int]) -> list[Subgraph]:
    """The arguments are in part -1, the output is in the last, and no node needs a later part."""
    nodes, last = list(module.graph.nodes), part_of[module.graph.output_node()]
    # A subgraph's shapes may be written in symbols that none of its ops takes.
    sizes = [n for n in nodes if isinstance(n.meta.get("val"), torch.SymInt)]
    sizes = [n for n in sizes if formula(n.meta["val"]).is_Symbol]
    last_use = {node: max((part_of[user] for user in node.users), default=-1) for node in nodes}
    last_use |= dict.fromkeys(sizes, last)

    parts = []
    for index in range(last + 1):
        own = [node for node in nodes if part_of[node] == index]
        taken = {source for node in own for source in node.all_input_nodes} | set(sizes)
        inputs = [node for node in nodes if node in taken and part_of[node] < index]
        results = [node for node in own if last_use[node] > index]
        dropped = [node for node in inputs if last_use[node] == index]
        parts.append(Subgraph(extract(module, inputs, own, results), inputs, results, dropped))
    return parts


def extract(
    module: GraphModule, inputs: list[Node], own: list[Node], results: list[Node]
) -> GraphModule:
    graph, copies = Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in own:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    if not own or own[-1].op != "output":
        graph.output(map_arg(results, copies.__getitem__))
    return GraphModule(module, graph)


def copy(module: GraphModule) -> GraphModule:
    arguments = arguments_of(module.graph)
    return extract(module, arguments, [x for x in module.graph.nodes if x.op != "placeholder"], [])


def chain(
    module: GraphModule, parts: Sequence[Subgraph], functions: Sequence[BoxedFunction]
) -> BoxedFunction:
    arguments = arguments_of(module.graph)

    def run(given: list[Any]) -> Any:
        held = dict(zip(arguments, given, strict=True))
        given.clear()
        for part, function in zip(parts, functions, strict=True):
            inputs = [held[node] for node in part.inputs]
            for node in part.dropped:
                del held[node]
            outputs = None  # Or it would keep the last part's results alive through this one.
            outputs = function(inputs)
            held.update(zip(part.results, outputs, strict=False))
        return outputs

    return run
