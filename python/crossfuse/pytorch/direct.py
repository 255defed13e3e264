"""Calling an inference graph without AOTAutograd's wrappers, where they have nothing to do.

They cost as much as the rest of a call on small tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, PlainAOTOutput

from crossfuse import _native
from crossfuse.pytorch.values import BoxedFunction


def _are_plain(descriptions: Sequence[Any], kind: Any, count: int) -> bool:
    """Whether none was added, dropped, merged with another or taken out of a tensor subclass."""
    return list(descriptions) == [kind(i) for i in range(count)]


def are_plain_arguments(examples: Sequence[Any]) -> bool:
    """Whether none is a container or of a subclass, which a wrapper might take apart or await."""
    kinds = {type(x) for x in examples if isinstance(x, torch.Tensor | list | tuple | dict)}
    return kinds <= {torch.Tensor, torch.nn.Parameter}


def plain_call_metadata(module: torch.fx.GraphModule, argument_count: int) -> Any:
    """AOTAutograd's description of the graph that is being compiled, or else None.

    It is given only if the graph takes Dynamo's arguments, and its first outputs are the results.
    """
    context = torch._guards.TracingContext.try_get()
    traced = context and context.fw_metadata
    # DDP makes the first call with fake tensors, and a wrapper answers it.
    if not traced or context.fakify_first_call:
        return None
    inputs = [node.meta.get("desc") for node in module.graph.find_nodes(op="placeholder")]
    outputs = module.graph.output_node().meta.get("desc", [None])
    if (
        not _are_plain(inputs, PlainAOTInput, argument_count)
        or not _are_plain(outputs[: traced.num_outputs], PlainAOTOutput, traced.num_outputs)
        or traced.num_mutated_inp_runtime_indices
        or traced.num_outputs_aliased
        or traced.dynamic_outputs
        or traced.tokens
        or traced.is_rng_op_functionalized
        or traced.grad_enabled_mutation is not None
        or torch._C._are_functorch_transforms_active()
    ):
        return None
    return traced


def direct_call(
    function: BoxedFunction, module: torch.fx.GraphModule, argument_count: int
) -> Callable[..., Any] | None:
    """`function` as Dynamo would call it, or None. The graph must be the one being compiled."""
    traced = plain_call_metadata(module, argument_count)
    if not traced or torch._C._is_any_autocast_enabled():
        return None
    if len(module.graph.output_node().args[0]) != traced.num_outputs:
        return None

    mutated = tuple(traced.mutated_graph_handled_indices_seen_by_autograd)
    if isinstance(function, _native.Runner) and not mutated:
        return function.call

    def call(*arguments: Any) -> Any:
        torch.autograd.graph.increment_version([arguments[i] for i in mutated])
        return function(list(arguments))

    return call
