"""Splitting a training graph into its forward and its backward.

PyTorch's min-cut partitioner chooses what is saved. The graph is prepared so that its choices suit
Crossfuse's kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from crossfuse.pytorch import overlap
from crossfuse.pytorch.calls import SEED_DRAW
from crossfuse.pytorch.checks import CHECK, KEEP
from crossfuse.pytorch.ops.random import REDRAW, UNDRAWN
from crossfuse.pytorch.postpone import postpone_peaks
from crossfuse.pytorch.saved import Saved, is_backward

aten = torch.ops.aten
_SHIELD = "crossfuse_shield"


def partition(
    joint: GraphModule,
    inputs: Any,
    *,
    num_fwd_outputs: int,
    anchor: int | None,
    static_lifetime_input_indices: Sequence[int] | None = None,
    **settings: Any,
) -> tuple[GraphModule, GraphModule]:
    """`anchor` is the position, among Dynamo's results, of one that the backward must be given."""
    _place_checks(joint.graph, num_fwd_outputs)
    _key_repeated_draws(joint.graph)
    _shield_outputs(joint.graph, num_fwd_outputs)
    # To save a buffer that the forward updates is to copy it, so it is not free as others are.
    writes = joint.graph.find_nodes(op="call_function", target=aten.copy_.default)
    updated = {node.args[0].name for node in writes if not is_backward(node)}
    names = [node.name for node in joint.graph.find_nodes(op="placeholder")]
    free = [i for i in static_lifetime_input_indices or () if names[i] not in updated]
    forward, backward = min_cut_rematerialization_partition(
        joint,
        inputs,
        num_fwd_outputs=num_fwd_outputs,
        static_lifetime_input_indices=free,
        **settings,
    )
    for node in forward.graph.find_nodes(op="call_function", target=aten.detach.default):
        if node.meta.get(_SHIELD):
            node.replace_all_uses_with(node.args[0])
            forward.graph.erase_node(node)

    saved = Saved(forward.graph, backward.graph, num_fwd_outputs)
    saved.add_draws()
    saved.copy_unprotected(
        overlap.updated_within(forward.graph) + overlap.updated_afterwards(forward.graph)
    )
    if anchor is not None:
        saved.add_result(anchor)
    forward.recompile()
    postpone_peaks(backward.graph)
    backward.recompile()
    return forward, backward


def _place_checks(graph: Graph, count: int) -> None:
    """Leaves each of the forward's checks to the forward, and keeps only what it would not run."""
    needed = {x for x in graph.output_node().args[0][:count] if isinstance(x, Node)}
    for node in reversed(graph.nodes):
        if node.target is KEEP and node.args[0] in needed:
            graph.erase_node(node)
            continue
        if node.target in (CHECK, KEEP) and not is_backward(node):
            node.meta.pop("recompute", None)
            node.meta["partitioner_tag"] = "must_be_in_forward"
        if node in needed or node.meta.get("partitioner_tag") == "must_be_in_forward":
            needed.update(node.all_input_nodes)


def _has_memory_budget(graph: Graph) -> bool:
    regional = any(
        "memory_budget" in str([*x.meta, *x.meta.get("custom", ())]) for x in graph.nodes
    )
    return regional or bool(torch._functorch.config.activation_memory_budget < 1)


def _key_repeated_draws(graph: Graph) -> None:
    """Makes each random op that the backward may repeat a function of a saved seed.

    Under a checkpoint, PyTorch would save and restore the generator's state around it, and nothing
    could be fused. Under a memory budget, the numbers themselves would have to be saved.
    """
    budgeted = _has_memory_budget(graph)
    seeds: dict[torch.device, Node] = {}
    for position, node in enumerate(list(graph.nodes)):
        if node.target not in UNDRAWN or not (must_recompute(node) or budgeted):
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
        like.meta = {"val": torch.empty_like(meta), "recompute": node.meta.get("recompute")}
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
