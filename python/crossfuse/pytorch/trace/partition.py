"""Splitting a training graph into its forward and its backward.

PyTorch's min-cut partitioner chooses what is saved. The graph is prepared so that its choices suit
Crossfuse's kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from crossfuse._products import Chooser
from crossfuse.pytorch import graphs
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.operators import CHECK, KEEP, SEED_DRAW
from crossfuse.pytorch.trace.saved import Saved
from crossfuse.pytorch.trace.scores import recompute_scores
from crossfuse.pytorch.translate.ops.random import REDRAW, UNDRAWN

aten = torch.ops.aten
_SHIELD = "crossfuse_shield"


def partition(
    joint: GraphModule,
    inputs: Any,
    *,
    num_fwd_outputs: int,
    anchor: int | None,
    chooser: Chooser,
    static_lifetime_input_indices: Sequence[int] | None = None,
    **settings: Any,
) -> tuple[GraphModule, GraphModule]:
    """`anchor` is the position, among Dynamo's results, of one that the backward must be given."""
    _place_checks(joint.graph, num_fwd_outputs)
    recompute_scores(joint.graph, num_fwd_outputs, chooser)
    _key_repeated_draws(joint.graph)
    _shield_outputs(joint.graph, num_fwd_outputs)
    # To save a buffer that the forward updates is to copy it, so it is not free as others are.
    writes = graphs.calls_of(joint.graph, aten.copy_.default)
    updated = {node.args[0] for node in writes if not internals.is_in_backward(node)}
    arguments = graphs.arguments_of(joint.graph)
    free = [i for i in static_lifetime_input_indices or () if arguments[i] not in updated]
    forward, backward = internals.min_cut_rematerialization_partition(
        joint,
        inputs,
        num_fwd_outputs=num_fwd_outputs,
        static_lifetime_input_indices=free,
        **settings,
    )
    for node in graphs.calls_of(forward.graph, aten.detach.default):
        if node.meta.get(_SHIELD):
            node.replace_all_uses_with(node.args[0])
            forward.graph.erase_node(node)

    saved = Saved(forward.graph, backward.graph, num_fwd_outputs)
    saved.add_draws()
    saved.copy_unprotected(
        graphs.updated_within(forward.graph) + graphs.updated_afterwards(forward.graph)
    )
    if anchor is not None:
        saved.add(internals.user_result(forward.graph, anchor))
    forward.recompile()
    backward.recompile()
    return forward, backward


def _place_checks(graph: Graph, count: int) -> None:
    """Leaves each of the forward's checks to the forward, and keeps only what it would not run."""
    needed = {x for x in graph.output_node().args[0][:count] if isinstance(x, Node)}
    for node in reversed(graph.nodes):
        if node.target is KEEP and node.args[0] in needed:
            graph.erase_node(node)
            continue
        if node.target in (CHECK, KEEP) and not internals.is_in_backward(node):
            internals.pin_to_forward(node)
        if node in needed or internals.is_pinned_to_forward(node):
            needed.update(node.all_input_nodes)


def _key_repeated_draws(graph: Graph) -> None:
    """Makes each random op that the backward may repeat a function of a saved seed.

    Under a checkpoint, PyTorch would save and restore the generator's state around it, and nothing
    could be fused. Under a memory budget, the numbers themselves would have to be saved.
    """
    budgeted = internals.has_memory_budget(graph)
    seeds: dict[torch.device, Node] = {}
    for position, node in enumerate(list(graph.nodes)):
        if node.target not in UNDRAWN or not (internals.must_recompute(node) or budgeted):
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
                internals.set_checkpoint_policy(seed, CheckpointPolicy.MUST_SAVE)
            like = graph.call_function(empty, node.args, node.kwargs)
            drawn = graph.call_function(REDRAW, (like, seeds[meta.device], position, normal))
        like.meta["val"] = torch.empty_like(meta)
        internals.set_checkpoint_policy(like, internals.checkpoint_policy(node))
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
