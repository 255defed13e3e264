"""Splitting a training graph into its forward and its backward.

PyTorch's min-cut partitioner chooses what is saved. The graph is prepared so that its choices suit
Crossfuse's kernels.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from crossfuse.pytorch.calls import SEED_DRAW
from crossfuse.pytorch.ops.random import REDRAW, UNDRAWN
from crossfuse.pytorch.postpone import postpone_peaks

aten = torch.ops.aten
_SHIELD = "crossfuse_shield"


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **settings: Any
) -> tuple[GraphModule, GraphModule]:
    _key_checkpointed_draws(joint.graph)
    _shield_outputs(joint.graph, num_fwd_outputs)
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **settings
    )
    for node in forward.graph.find_nodes(op="call_function", target=aten.detach.default):
        if node.meta.get(_SHIELD):
            node.replace_all_uses_with(node.args[0])
            forward.graph.erase_node(node)
    forward.recompile()
    postpone_peaks(backward.graph)
    backward.recompile()
    return forward, backward


def _key_checkpointed_draws(graph: Graph) -> None:
    """Makes each random op that the backward repeats a function of a saved seed.

    PyTorch would save and restore the generator's state around it, and nothing could be fused.
    """
    seeds: dict[torch.device, Node] = {}
    for position, node in enumerate(list(graph.nodes)):
        if node.target not in UNDRAWN or not must_recompute(node):
            continue
        meta = node.meta["val"]
        if not meta.is_floating_point() or node.kwargs.get("pin_memory"):
            continue
        empty, normal = UNDRAWN[node.target]
        with graph.inserting_before(node):
            if meta.device not in seeds:
                placement = {"dtype": torch.int64, "device": meta.device}
                seed = seeds[meta.device] = graph.call_function(*SEED_DRAW, placement)
                seed.meta["val"] = meta.new_empty((), dtype=torch.int64)
                seed.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            like = graph.call_function(empty, node.args, node.kwargs)
            drawn = graph.call_function(REDRAW, (like, seeds[meta.device], position, normal))
        like.meta = {"val": torch.empty_like(meta), "recompute": node.meta["recompute"]}
        drawn.meta = node.meta
        node.replace_all_uses_with(drawn)
        graph.erase_node(node)


def _shield_outputs(graph: Graph, count: int) -> None:
    """Puts an op that the partitioner cannot fuse between each result and the graph's output.

    Without it, the partitioner takes the output for a part of the backward that needs the value in
    memory, and saves a mask of a ReLU's result, say, that the backward could compute for nothing.
    """
    output = graph.output_node()
    results = list(output.args[0])
    for index, node in enumerate(results[:count]):
        computed = isinstance(node, Node) and node.op == "call_function"
        if computed and isinstance(node.meta.get("val"), torch.Tensor) and len(node.users) > 1:
            with graph.inserting_after(node):
                results[index] = graph.call_function(aten.detach.default, (node,))
            results[index].meta = {"val": node.meta["val"], _SHIELD: True}
    output.args = (type(output.args[0])(results),)
