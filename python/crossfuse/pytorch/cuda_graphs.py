"""Recording compiled graphs as CUDA graphs, and replaying them.

PyTorch's CUDA graph trees do the recording and own the memory, as they do for Inductor, so the
same rules hold for the user: an output lasts until the next step begins.
"""

from __future__ import annotations

import logging
import operator
import sys
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from crossfuse.pytorch.sizes import overlaps_itself
from crossfuse.pytorch.values import BoxedFunction

log = logging.getLogger("crossfuse")
aten = torch.ops.aten

Role = Literal["inference", "forward", "backward"]
# The trees copy an input that is aligned to less, so a write to it would be lost.
_ALIGNMENT = 16


def reset() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def _tensors(nodes: Iterable[Node]) -> list[torch.Tensor]:
    traced = tree_leaves([node.meta.get("val") for node in nodes])
    return [meta for meta in traced if isinstance(meta, torch.Tensor)]


def _devices(nodes: Iterable[Node]) -> set[torch.device]:
    return {meta.device for meta in _tensors(nodes) if meta.device.type != "meta"}


def _static_inputs(arguments: list[Node], role: Role) -> list[int]:
    """Those that keep their address from step to step. The others are copied for each replay."""
    if role != "backward":
        return list(torch._guards.TracingContext.get().fw_metadata.static_input_indices)
    return [
        i
        for i, node in enumerate(arguments)
        if not node.name.startswith(("tangents", "bwd_")) and node.meta.get("is_static_input", True)
    ]


def obstacle(module: GraphModule, has_fallbacks: bool) -> str | None:
    """Why a replay would not do what a run does."""
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    graph = module.graph
    arguments = graph.find_nodes(op="placeholder")
    # In between, a CPU tensor is a constant that kernels take by value, unless PyTorch handles it.
    ends = [*arguments, *graph.output_node().all_input_nodes]
    devices = _devices(graph.nodes if has_fallbacks else ends)
    if [device.type for device in devices] != ["cuda"]:
        return "its tensors are not all on one GPU"
    if node := get_first_incompatible_cudagraph_node(module):
        return f"{node.target} needs the host"
    if any(isinstance(child, GraphModule) for child in module.children()):
        return "it has control flow"
    if any(getattr(node.target, "namespace", "") == "streams" for node in graph.nodes):
        return "it uses several streams"
    if any(n.target is aten.as_strided.default and len(n.args) > 3 for n in graph.nodes):
        return "as_strided counts from the start of a storage, which a copied input would change"
    if any(map(overlaps_itself, _tensors(arguments))):  # The trees can copy an expanded one.
        return "elements of an input share memory"
    return None


class Recorder:
    """Wraps the graphs that come of one of Dynamo's: an inference, or a forward and a backward."""

    def __init__(self) -> None:
        self._forward_device: int | None = None  # Set if the forward is recorded.

    def wrap(
        self, function: BoxedFunction, module: GraphModule, role: Role, has_fallbacks: bool
    ) -> BoxedFunction:
        arguments = module.graph.find_nodes(op="placeholder")
        on_gpu = any(device.type == "cuda" for device in _devices(module.graph.nodes))
        if not on_gpu or (role == "backward" and self._forward_device is None):
            return function

        static = _static_inputs(arguments, role)
        writes = module.graph.find_nodes(op="call_function", target=aten.copy_.default)
        written = {node.args[0] for node in writes}
        mutated = tuple(i for i, node in enumerate(arguments) if node in written)
        reason = obstacle(module, has_fallbacks)
        if not set(mutated) <= set(static):
            reason = "it mutates an input that is not a parameter, a buffer or marked as static"
        if reason:
            log.warning("running a %s graph without CUDA graphs: %s", role, reason)
            return self._ending_step(function) if role == "backward" else function

        (device,) = _devices([*arguments, *module.graph.output_node().all_input_nodes])
        self._forward_device = device.index
        replay = _recorded(function, module, role, device.index, static, mutated)

        def run(inputs: list[Any]) -> Any:
            misaligned = any(inputs[i].data_ptr() % _ALIGNMENT for i in mutated)
            return (function if misaligned else replay)(inputs)

        return run if mutated else replay

    def _ending_step(self, backward: BoxedFunction) -> BoxedFunction:
        """The trees keep a recorded forward's memory until they hear of its backward."""
        from torch._inductor.cudagraph_trees import get_manager

        def run(inputs: list[Any]) -> Any:
            if manager := get_manager(self._forward_device, create_if_none_exists=False):
                manager.set_to_running_backward()
            return backward(inputs)

        return run


def _recorded(
    function: BoxedFunction,
    module: GraphModule,
    role: Role,
    device: int,
    static: list[int],
    mutated: tuple[int, ...],
) -> BoxedFunction:
    from torch._inductor.compile_fx import cudagraphify
    from torch._inductor.cudagraph_utils import get_placeholder_info

    attributes = module.graph.find_nodes(op="get_attr")
    constants = [operator.attrgetter(node.target)(module) for node in attributes]
    replay: BoxedFunction = cudagraphify(
        function,
        static,
        device_index=device,
        stack_traces=[getattr(x, "stack_trace", None) for x in module.graph.output_node().args[0]],
        is_backward=role == "backward",
        is_inference=role == "inference",
        constants=tuple(x for x in constants if isinstance(x, torch.Tensor) and x.is_cuda),
        placeholders=get_placeholder_info(module.graph),
        mutated_input_idxs=mutated,
    )
    return replay
