"""Keeping attention's scores out of what a forward saves, so that memory is linear in the length.

The compiler stores no part of a chain, unless the backward wants it. So every value of the scores'
size is marked to be computed again, masks and biases included. A softmax is taken apart, so that
two numbers a row are saved in its place.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from crossfuse._products import Chooser
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.graphs import add_call, ancestors, traced, traced_tensors
from crossfuse.pytorch.operators import CPU_ATTENTION, packet_of
from crossfuse.pytorch.tensors import storage_of
from crossfuse.pytorch.translate import chains, products

aten = torch.ops.aten


def recompute_scores(joint: Graph, results: int, chooser: Chooser) -> None:
    """`results` is the number of the forward's own. A checkpoint's own policies are kept."""
    forward = [
        x for x in joint.nodes if x.op == "call_function" and not internals.is_in_backward(x)
    ]
    chosen = products.choose_all(forward, chooser)
    generated = {x for x, product in chosen.items() if product.generated}
    fusible = {x for x in forward if x not in chosen and chains.is_translated(x)}
    returned = set(map(storage_of, joint.output_node().args[0][:results])) - {None}

    found: set[Node] = set()
    for node in generated:
        if packet_of(node.target) in CPU_ATTENTION and (mask := node.kwargs.get("attn_mask")):
            found |= _masks([mask], traced(mask), fusible)
        elif node.target in chains.FIRST_PRODUCTS:
            chain = chains.chain_of(node, fusible)
            ends = {user for x in chain for user in x.users} & generated
            # What is returned is in memory anyway.
            if (
                ends
                and chains.pays(node, chain | ends)
                and not returned & set(map(storage_of, chain))
            ):
                found |= chain
                for x in chain:
                    others = x.args[: x.target in chains.ADDING] if x is node else x.all_input_nodes
                    found |= _masks(others, traced(x), fusible - chain)
    for node in sorted(found):
        if internals.checkpoint_policy(node) is None:
            internals.set_checkpoint_policy(node, CheckpointPolicy.MUST_RECOMPUTE)
            if node.target is aten._softmax.default:
                _take_apart(node)


def _masks(nodes: Any, scores: Any, fusible: set[Node]) -> set[Node]:
    """Those of the nodes and their ancestors that have an element for each query and key."""
    if not isinstance(scores, torch.Tensor) or scores.dim() < 2:
        return set()
    lengths = Counter(map(internals.formula, scores.shape[-2:]))

    def is_square(node: Node) -> bool:
        shapes = (Counter(map(internals.formula, x.shape)) for x in traced_tensors(node))
        return node in fusible and any(lengths <= shape for shape in shapes)

    return set(ancestors(nodes, is_square))


def _take_apart(softmax: Node) -> None:
    """Into the ops of its translation, so that no result changes."""
    graph, (x, dim, _), dtype = softmax.graph, softmax.args, traced(softmax).dtype

    def piece(op: Any, *args: Any, saved: bool = False, **kwargs: Any) -> Node:
        node = add_call(graph, op, *args, **kwargs)
        node.meta = softmax.meta | {"val": traced(node)}
        if saved:
            internals.set_checkpoint_policy(node, CheckpointPolicy.MUST_SAVE)
        return node

    with graph.inserting_before(softmax):
        wide = piece(aten._to_copy.default, x, dtype=internals.get_computation_dtype(dtype))
        peak = piece(aten.amax.default, wide, [dim], True, saved=True)
        powers = piece(aten.exp.default, piece(aten.sub.Tensor, wide, peak))
        total = add_call(graph, aten.sum.dim_IntList, powers, [dim], True)
        weights = piece(aten.mul.Tensor, powers, piece(aten.reciprocal.default, total, saved=True))
    softmax.target, softmax.args = aten._to_copy.default, (weights,)
    softmax.kwargs = {"dtype": dtype, "memory_format": torch.contiguous_format}
