"""Refusing the updates of inputs that AOTAutograd's wrappers would get wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph

from crossfuse.pytorch import graphs
from crossfuse.pytorch.graphs import Untranslatable, traced
from crossfuse.pytorch.tensors import dim_order, is_dense
from crossfuse.pytorch.torch_internals import Metadata, base_of, has_merged_inputs


def views_of_leaves(arguments: Sequence[Any]) -> set[int]:
    """The positions of those that autograd lets nobody write to, but through `detach`."""
    bases = (base_of(x) if isinstance(x, torch.Tensor) else None for x in arguments)
    return {i for i, x in enumerate(bases) if x is not None and x.is_leaf and x.requires_grad}


def refuse_unsafe(graph: Graph, metadata: Metadata, training: bool, unwritable: set[int]) -> None:
    """`unwritable` is what `views_of_leaves` gave for the traced call."""
    if has_merged_inputs(graph) and (training or metadata.returns_aliases):
        raise Untranslatable("an updated input shares memory with another")
    # With symbolic sizes they take a view's strides from the graph, whose update has no gaps.
    arguments = graphs.arguments_of(graph)
    if metadata.viewed_inputs and any(isinstance(traced(x), torch.SymInt) for x in arguments):
        for x in graphs.updated_within(graph) + graphs.updated_afterwards(graph):
            is_viewed = arguments.index(x) in metadata.viewed_inputs
            if is_viewed and not is_dense(traced(x), dim_order(traced(x))):
                raise Untranslatable("a result is a view of an updated input that has gaps")
    # They would repeat a write through `detach` on the input itself.
    if unwritable & metadata.tracked_updates:
        raise Untranslatable("it writes through detach to a view of a parameter")
