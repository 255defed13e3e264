"""What tracing, translating and running all ask of an FX graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from crossfuse._profile import Fallback
from crossfuse.pytorch.tensors import storage_of
from crossfuse.pytorch.torch_internals import returned_updates, tracing_like, tree_leaves

# A compiled graph. It empties its list of arguments, so that they can be freed while it runs.
BoxedFunction = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Compiled:
    module: GraphModule
    function: BoxedFunction
    fallbacks: list[Fallback]


class Untranslatable(Exception):
    """A node or a graph has no exact translation, so it runs in PyTorch. The message says why."""


class BetterInLibrary(Untranslatable):
    """PyTorch's kernel for a node is the faster, so that calling it is no fallback."""


class Subprogram:
    """A node's target that runs compiled graphs of its own, so that calling it is no fallback."""


def traced(node: Node) -> Any:
    """Its value when it was traced: a fake tensor, a symbolic number, or a sequence of them."""
    return node.meta.get("val")


def traced_tensors(*nodes: Node) -> list[torch.Tensor]:
    return [x for x in tree_leaves([*map(traced, nodes)]) if isinstance(x, torch.Tensor)]


def arguments_of(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def calls_of(graph: Graph, op: Any) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=op))


def ancestors(nodes: Iterable[Node], admits: Callable[[Node], bool]) -> list[Node]:
    """In order, the nodes and what they depend on, as far as `admits` accepts each step."""
    found, pending = set[Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found and admits(node):
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def descendants(nodes: Iterable[Node], barriers: Iterable[Node] = ()) -> set[Node]:
    """The nodes, and all that depend on them other than through the barriers."""
    found, barriers = set(pending := list(nodes)), set(barriers)
    while pending:
        new = pending.pop().users.keys() - found - barriers
        found |= new
        pending += new
    return found


def add_call(graph: Graph, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a node with its traced value. Its operands have theirs, and one is a tensor."""
    node = graph.call_function(op, args, kwargs)
    values = map_arg((args, kwargs), traced)
    with tracing_like(traced_tensors(*node.all_input_nodes)[0]):
        node.meta["val"] = op(*values[0], **values[1])
    return node


def updated_within(graph: Graph) -> list[Node]:
    return [node.args[0] for node in calls_of(graph, torch.ops.aten.copy_.default)]


def updated_afterwards(graph: Graph) -> list[Node]:
    """The inputs whose new elements the graph returns, for AOTAutograd to write."""
    # A view comes back if only sizes or strides have changed.
    pairs = returned_updates(graph)
    return [old for old, new in pairs if storage_of(old) not in (None, storage_of(new))]
