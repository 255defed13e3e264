"""Guarding against inputs that share memory in another way than the traced ones did.

A functional graph reads the old elements of each input, and Dynamo does not guard against inputs
that overlap. The core raises OverlapError, before anything is changed, for the inputs and updates
that it sees. This adds what only PyTorch knows of.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from crossfuse import _native
from crossfuse.errors import OverlapError
from crossfuse.pytorch import graphs
from crossfuse.pytorch.run.target import target_of
from crossfuse.pytorch.tensors import obstacle, storage_of
from crossfuse.pytorch.torch_internals import base_of, has_storage

Placement = list[Any]


def guarded(compiled: graphs.Compiled) -> graphs.BoxedFunction:
    """Gives the core's check every tensor, if PyTorch makes a write or alone reads an input."""
    graph = compiled.module.graph
    arguments = graphs.arguments_of(graph)
    metas = [*map(graphs.traced, arguments)]
    tensors = [i for i, x in enumerate(metas) if storage_of(x) and x.device.type != "meta"]
    updated = set(graphs.updated_afterwards(graph))
    if compiled.fallbacks or any(obstacle(metas[i]) for i in tensors):
        updated |= set(graphs.updated_within(graph))
    written = [i for i in tensors if arguments[i] in updated]
    if not written or len(tensors) < 2:
        return compiled.function
    reader = target_of(torch.device("cpu"), None).tensors
    return _native.OverlapGuard(compiled.function, reader, tensors, written)


def placement(arguments: Sequence[Any]) -> Placement:
    """Which arguments share a storage, where each of those lies in it, and what it is a view of."""
    sharing = collections.defaultdict(list)
    for i, x in enumerate(arguments):
        if isinstance(x, torch.Tensor) and has_storage(x) and (storage := storage_of(x)):
            sharing[storage].append(i)

    def place(x: torch.Tensor | None) -> Any:
        if x is None:
            return None
        layout = x.shape, x.stride(), x.storage_offset(), x.untyped_storage().nbytes()
        return layout, x.requires_grad, place(base_of(x))

    groups = (group for group in sharing.values() if len(group) > 1)
    return [[(i, place(arguments[i])) for i in group] for group in groups]


def placed_as(traced: Placement, function: Callable[..., Any]) -> Callable[..., Any]:
    """For a graph with merged inputs, which has the traced places in their base built in."""

    def call(*arguments: Any) -> Any:
        if placement(arguments) != traced:
            raise OverlapError("an updated input shares memory in another way than when traced")
        return function(*arguments)

    return call
