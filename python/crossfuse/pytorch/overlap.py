"""Refusing a call in which a mutated input overlaps another, where the core cannot see that.

A graph that was traced on separate inputs reads the old elements of each, and Dynamo does not guard
against their overlapping later. The core checks the inputs that it updates against those that it
reads. This covers the updates that PyTorch makes, and the tensors that only PyTorch reads.
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.fx import GraphModule, Node

from crossfuse.errors import Error
from crossfuse.pytorch.values import BoxedFunction


def _is_strided(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested


def _storage(x: torch.Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def _updated_afterwards(module: GraphModule) -> list[Node]:
    """The inputs whose new elements the graph returns, for AOTAutograd to write."""
    output = module.graph.output_node()
    arguments = {node.meta.get("desc"): node for node in module.graph.find_nodes(op="placeholder")}
    found = []
    for description, result in zip(output.meta.get("desc", ()), output.args[0], strict=False):
        if isinstance(description, InputMutationAOTOutput):
            argument = arguments.get(description.mutated_input)
            metas = [node.meta.get("val") for node in (argument, result) if node]
            # A view comes back if only sizes or strides have changed.
            if len({_storage(meta) for meta in metas if _is_strided(meta)}) == 2:
                found.append(argument)
    return found


def guarded(function: BoxedFunction, module: GraphModule, has_fallbacks: bool) -> BoxedFunction:
    arguments = module.graph.find_nodes(op="placeholder")
    written = set(_updated_afterwards(module))
    if has_fallbacks:
        copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        written |= {node.args[0] for node in copies}
    tensors = [i for i, node in enumerate(arguments) if _is_strided(node.meta.get("val"))]
    watched = [i for i in tensors if arguments[i] in written]
    if not watched or len(tensors) < 2:
        return function
    overlapping = torch._C._dynamo.guards.compute_overlapping_tensors

    def run(inputs: list[Any]) -> Any:
        sharing = collections.defaultdict(list)
        for i in tensors:
            sharing[_storage(inputs[i])].append(i)
        for i in watched:
            for other in sharing[_storage(inputs[i])]:
                if other != i and overlapping([inputs[i], inputs[other]], symbolic=False):
                    raise Error(f"input {i} is updated, and shares memory with input {other}")
        return function(inputs)

    return run
