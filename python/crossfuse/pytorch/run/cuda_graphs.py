"""Recording compiled graphs as CUDA graphs, and replaying them.

PyTorch's CUDA graph trees do the recording and own the memory, as they do for Inductor, so the
same rules hold for the user: an output lasts until the next step begins.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch.fx import GraphModule, Node

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.graphs import (
    BoxedFunction,
    Compiled,
    arguments_of,
    traced_tensors,
    updated_within,
)
from crossfuse.pytorch.tensors import overlaps_itself

log = logging.getLogger("crossfuse")
aten = torch.ops.aten

Role = Literal["inference", "forward", "backward"]
# The trees copy an input that is aligned to less, so a write to it would be lost.
_ALIGNMENT = 16


def _devices(nodes: Iterable[Node]) -> set[torch.device]:
    return {meta.device for meta in traced_tensors(*nodes) if meta.device.type != "meta"}


def obstacle(module: GraphModule, has_fallbacks: bool) -> str | None:
    """Why a replay would not do what a run does."""
    graph = module.graph
    arguments = arguments_of(graph)
    # In between, a CPU tensor is a constant that kernels take by value, unless PyTorch handles it.
    ends = [*arguments, *graph.output_node().all_input_nodes]
    devices = _devices(graph.nodes if has_fallbacks else ends)
    if [device.type for device in devices] != ["cuda"]:
        return "its tensors are not all on one GPU"
    if node := internals.get_first_incompatible_cudagraph_node(module):
        return f"{node.target} needs the host"
    if any(isinstance(child, GraphModule) for child in module.children()):
        return "it has control flow"
    if any(getattr(node.target, "namespace", "") == "streams" for node in graph.nodes):
        return "it uses several streams"
    if any(n.target is aten.as_strided.default and len(n.args) > 3 for n in graph.nodes):
        return "as_strided counts from the start of a storage, which a copied input would change"
    if any(map(overlaps_itself, traced_tensors(*arguments))):  # The trees can copy an expanded one.
        return "elements of an input share memory"
    return None


class Recorder:
    """Wraps the graphs that come of one of Dynamo's: an inference, or a forward and a backward."""

    def __init__(self) -> None:
        self._forward_device: int | None = None  # Set if the forward is recorded.

    def wrap(self, compiled: Compiled, role: Role, static: list[int]) -> BoxedFunction:
        """`static` has the positions of the forward's inputs that keep their addresses."""
        function, module = compiled.function, compiled.module
        arguments = arguments_of(module.graph)
        on_gpu = any(device.type == "cuda" for device in _devices(module.graph.nodes))
        if not on_gpu or (role == "backward" and self._forward_device is None):
            return function

        # The inputs that are not static are copied for each replay.
        if role == "backward":
            static = [i for i, x in enumerate(arguments) if internals.is_static_in_backward(x)]
        written = set(updated_within(module.graph))
        mutated = tuple(i for i, node in enumerate(arguments) if node in written)
        reason = obstacle(module, bool(compiled.fallbacks))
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

        def run(inputs: list[Any]) -> Any:
            if manager := internals.get_manager(self._forward_device, create_if_none_exists=False):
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
    attributes = module.graph.find_nodes(op="get_attr")
    constants = [operator.attrgetter(node.target)(module) for node in attributes]
    replay: BoxedFunction = internals.cudagraphify(
        function,
        static,
        device_index=device,
        stack_traces=[getattr(x, "stack_trace", None) for x in module.graph.output_node().args[0]],
        is_backward=role == "backward",
        is_inference=role == "inference",
        constants=tuple(x for x in constants if isinstance(x, torch.Tensor) and x.is_cuda),
        placeholders=internals.get_placeholder_info(module.graph),
        mutated_input_idxs=mutated,
    )
    return replay
