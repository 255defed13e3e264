"""Splitting an inference graph into what runs once and what runs on each call."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from crossfuse.pytorch.freezing import cut, packing
from crossfuse.pytorch.graphs import ancestors, arguments_of, traced, traced_tensors
from crossfuse.pytorch.operators import overloads
from crossfuse.pytorch.tensors import storage_of

aten = torch.ops.aten
_ASSERTIONS = frozenset(overloads("_assert_tensor_metadata"))


@dataclass(frozen=True)
class Split:
    sources: list[int]  # The positions of the arguments that `once` takes.
    once: GraphModule  # It returns the values to keep.
    each_call: GraphModule  # It takes all the arguments, and then those values.


def split(module: GraphModule, frozen: Collection[int], packs: bool) -> Split | None:
    """None if nothing is worth keeping. `frozen` has the positions of the unchanging arguments."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        if node.target not in _ASSERTIONS:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    arguments = arguments_of(graph)
    sources = {arguments[i] for i in frozen}
    _share_equal_nodes(cut.constants(graph, sources))
    proposals = packing.propose(cut.constants(graph, sources)) if packs else []
    constants = cut.constants(graph, sources)
    kept = cut.choose(constants)
    folded = ancestors(kept, lambda _: True)
    packing.withdraw([x for x in proposals if x.copy not in folded])
    if not kept:
        return None

    once, copies = Graph(), {}
    for node in folded:
        copies[node] = once.node_copy(node, copies.__getitem__)
    once.output([copies[node] for node in kept])
    positions = [arguments.index(x) for x in folded if x.op == "placeholder"]
    _take_as_arguments(graph, kept)
    for node in reversed(constants):
        if node.op != "placeholder" and not node.users and node in copies:
            graph.erase_node(node)
    return Split(positions, GraphModule(module, once), GraphModule(module, graph))


def _share_equal_nodes(constants: list[Node]) -> None:
    """A weight that is used twice is cast twice, and should be kept once."""
    returned = _returned_storages(constants[0].graph) if constants else set()
    seen: dict[Any, Node] = {}
    for node in constants:
        if node.op == "call_function" and returned.isdisjoint(
            map(storage_of, traced_tensors(node))
        ):
            # Their text tells 1 from 1.0, and 0.0 from -0.0.
            first = seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                node.graph.erase_node(node)


def _returned_storages(graph: Graph) -> set[int | None]:
    return set(map(storage_of, graph.output_node().all_input_nodes)) - {None}


def _take_as_arguments(graph: Graph, kept: list[Node]) -> None:
    """What the caller gets is the caller's to change, so it is a copy."""
    returned, arguments = _returned_storages(graph), arguments_of(graph)
    for node in kept:
        with graph.inserting_after(arguments[-1] if arguments else None):
            arguments.append(value := graph.placeholder(f"kept_{node.name}"))
        value.meta["val"] = traced(node)
        if storage_of(node) in returned:
            value.meta["val"] = traced(node).clone()
            with graph.inserting_before(node):
                value = graph.call_function(aten.clone.default, (value,))
            value.meta = dict(node.meta)
        node.replace_all_uses_with(value)
