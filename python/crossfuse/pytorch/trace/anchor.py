"""An empty extra result that ties a compiled backward to its own place in autograd's graph.

A double backward is refused by a node that autograd reaches only on the way to some input. The
backward's saved tensors are cut off from the inputs, so on their own they would let a second
derivative pass that node by, and come out as zero. The anchor is a result of the forward, and is
saved too. It therefore leads back through the forward's node to every input.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from crossfuse.pytorch.torch_internals import base_of, example_value, version_of


def _example(node: Any) -> torch.Tensor | None:
    example = example_value(node) if isinstance(node, Node) else None
    return example if isinstance(example, torch.Tensor) else None


def add(graph: Graph, arguments: Sequence[Any]) -> int | None:
    """Adds it to Dynamo's graph, if that will have a backward, and returns its position."""
    if not any(getattr(x, "requires_grad", False) for x in arguments):
        return None
    output = graph.output_node()
    results = list(output.args[0])
    differentiable = [x for x in map(_example, results) if x is not None and x.requires_grad]
    # An input that is changed in place gets a new history, and is then a result too.
    for node, given in zip(graph.find_nodes(op="placeholder"), arguments, strict=True):
        x = _example(node)
        if x is None or not x.requires_grad:
            continue
        may_change = given.requires_grad and (base_of(given) is not None or not given.is_leaf)
        changed = may_change and version_of(x) > 0 and torch.is_grad_enabled()
        if changed or not given.requires_grad:
            differentiable.append(x)
    if not differentiable:
        return None
    settings = {"dtype": torch.float32, "device": differentiable[0].device, "requires_grad": True}
    with graph.inserting_before(output):
        output.args = ((*results, graph.call_function(torch.empty, (0,), settings)),)
    return len(results)
