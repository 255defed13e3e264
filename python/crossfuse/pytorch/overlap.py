"""Noticing that a call's inputs share memory in another way than the traced ones did.

A functional graph reads the old elements of each input, and Dynamo does not guard against inputs
that overlap. The core checks the inputs that it updates against those that it reads. This covers
the rest, and like the core raises OverlapError before anything is changed.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd import descriptors as aot
from torch.fx import Graph, GraphModule, Node

from crossfuse.errors import OverlapError
from crossfuse.pytorch.sizes import dim_order, is_dense
from crossfuse.pytorch.target import target_of
from crossfuse.pytorch.values import BoxedFunction, Untranslatable, obstacle, storage_of


def updated_within(graph: Graph) -> list[Node]:
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return [node.args[0] for node in copies]


def updated_afterwards(graph: Graph) -> list[Node]:
    """The inputs whose new elements the graph returns, for AOTAutograd to write."""
    output = graph.output_node()
    arguments = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    found = []
    for description, result in zip(output.meta.get("desc", ()), output.args[0], strict=False):
        if isinstance(description, aot.InputMutationAOTOutput):
            argument = arguments.get(description.mutated_input)
            # A view comes back if only sizes or strides have changed.
            if storage_of(argument) not in (None, storage_of(result)):
                found.append(argument)
    return found


def guarded(function: BoxedFunction, module: GraphModule, has_fallbacks: bool) -> BoxedFunction:
    arguments = module.graph.find_nodes(op="placeholder")
    metas = [node.meta.get("val") for node in arguments]
    tensors = [i for i, x in enumerate(metas) if storage_of(x) and x.device.type != "meta"]
    written = set(updated_afterwards(module.graph))
    if has_fallbacks or any(obstacle(metas[i]) for i in tensors):
        written |= set(updated_within(module.graph))
    watched = [i for i in tensors if arguments[i] in written]
    if not watched or len(tensors) < 2:
        return function
    find_overlap = target_of(torch.device("cpu"), None).tensors.find_overlap

    def run(inputs: list[Any]) -> Any:
        if found := find_overlap(inputs, tensors, watched):
            raise OverlapError(
                "input {} is updated, and shares memory with input {}".format(*found)
            )
        return function(inputs)

    return run


def has_merged_inputs(module: GraphModule) -> bool:
    """Whether inputs overlapped when traced, so that the graph takes one base for them all."""
    merged = aot.ViewBaseAOTInput | aot.SyntheticBaseAOTInput
    arguments = module.graph.find_nodes(op="placeholder")
    return any(isinstance(node.meta.get("desc"), merged) for node in arguments)


def refuse_misplaced_views(module: GraphModule, traced: Any, training: bool) -> None:
    """Raises Untranslatable where AOTAutograd's wrappers would take the wrong view of an input.

    `traced` is their description of the graph.
    """
    if has_merged_inputs(module) and (training or traced.num_outputs_aliased):
        raise Untranslatable("an updated input shares memory with another")
    # With symbolic sizes they take a view's strides from the graph, whose update has no gaps.
    arguments = module.graph.find_nodes(op="placeholder")
    if traced.num_outputs_aliased and any(
        isinstance(x.meta.get("val"), torch.SymInt) for x in arguments
    ):
        viewed = {x.base_idx for x in traced.output_info if x.output_type.name == "alias_of_input"}
        for node in updated_within(module.graph) + updated_afterwards(module.graph):
            meta, position = node.meta["val"], arguments.index(node) - len(traced.tokens)
            if position in viewed and not is_dense(meta, dim_order(meta)):
                raise Untranslatable("a result is a view of an updated input that has gaps")


def views_of_leaves(arguments: Sequence[Any]) -> list[int]:
    """The positions of those that autograd lets nobody write to, but through `detach`."""
    bases = (getattr(x, "_base", None) for x in arguments)
    return [i for i, x in enumerate(bases) if x is not None and x.is_leaf and x.requires_grad]


def refuse_tracked_writes(traced: Any, untrackable: list[int]) -> None:
    """AOTAutograd's wrappers would repeat a write through `detach` on the input itself."""
    for i in set(untrackable) & set(traced.mutated_inp_runtime_indices):
        if traced.input_info[i].requires_grad and not traced.input_info[i].is_leaf:
            raise Untranslatable("it writes through detach to a view of a parameter")


def _placement(arguments: Sequence[Any]) -> list[Any]:
    """Which arguments share a storage, where each of those lies in it, and what it is a view of."""
    sharing = collections.defaultdict(list)
    for i, x in enumerate(arguments):
        if (storage := storage_of(x)) is not None:
            sharing[storage].append(i)

    def place(x: torch.Tensor | None) -> Any:
        if x is None:
            return None
        layout = x.shape, x.stride(), x.storage_offset(), x.untyped_storage().nbytes()
        return layout, x.requires_grad, place(x._base)

    groups = (group for group in sharing.values() if len(group) > 1)
    return [[(i, place(arguments[i])) for i in group] for group in groups]


def placed_as(examples: Sequence[Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """For a graph with merged inputs, which has the traced places in their base built in."""
    traced = _placement(examples)

    def call(*arguments: Any) -> Any:
        if _placement(arguments) != traced:
            raise OverlapError("an updated input shares memory in another way than when traced")
        return function(*arguments)

    return call
