"""Replaces the ops on the logits of an inference or a joint graph with loops over chunks of rows.

logits = mm(x, w)                             picked, = in_chunks([x, w, labels])
chances = _log_softmax(logits, 1)       ->    loss = -picked.mean()
loss = -gather(chances, 1, labels).mean()
"""

from __future__ import annotations

import logging

import torch
from torch.fx import GraphModule, Node

from crossfuse.pytorch.chunks import early as earlies
from crossfuse.pytorch.chunks import region as regions
from crossfuse.pytorch.chunks.body import Body, extract, sum_type
from crossfuse.pytorch.chunks.loop import Loop
from crossfuse.pytorch.chunks.region import Region
from crossfuse.pytorch.chunks.rule import Rule
from crossfuse.pytorch.chunks.shapes import Unchunkable
from crossfuse.pytorch.chunks.splice import Splice
from crossfuse.pytorch.graphs import arguments_of, descendants, traced
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.run.target import is_offloaded
from crossfuse.pytorch.torch_internals import is_in_backward, is_tangent

log = logging.getLogger("crossfuse")


def chunk_losses(module: GraphModule, options: Options) -> None:
    gone: set[Node] = set()
    softmaxes = [node for node in module.graph.nodes if regions.logits_of(node)]
    for node in softmaxes:
        if node not in gone and (seed := regions.logits_of(node)):
            try:
                gone |= _chunk(*seed, options)
            except Unchunkable as problem:
                log.debug("the logits %s are held whole: %s", seed[0].name, problem)
    if softmaxes:
        module.recompile()


def _chunk(logits: Node, dim: int, options: Options) -> set[Node]:
    """Returns the nodes that are gone. If it raises Unchunkable, it has changed no result."""
    rule = Rule(traced(logits), dim)
    if is_offloaded(logits.graph.owning_module, options.device):
        raise Unchunkable("each chunk would copy the weight to the device again")
    region = regions.find(logits, dim)
    loops = _plan(region, rule)
    for body, _ in loops:
        rule.require_small([(traced(x), sum_type(x)) for x in body.sums], repeats=len(loops) > 1)
    splices = [Splice(region, body, early) for body, early in loops]
    for splice, (body, _) in zip(splices, loops, strict=True):
        splice.apply(Loop(body, rule.chunk_length, rule.rows_vary, options))
    replaced = set(region.class_dims).union(*(body.members for body, _ in loops))
    gone = set()
    for node in sorted(replaced, reverse=True):
        if node.op != "placeholder" and not node.users:
            node.graph.erase_node(node)
            gone.add(node)
    return gone


def _plan(region: Region, rule: Rule) -> list[tuple[Body, earlies.Early | None]]:
    """One loop for the forward, and before it in the list one for the backward if that needs it."""
    late = [x for x in region.sinks if is_in_backward(x)]
    if len(late) == len(region.sinks):
        raise Unchunkable("only the backward computes them")
    if not late:
        return [(extract(region, region.sinks), None)]

    backward = extract(region, late)
    given = backward.given
    reached = [descendants([x]) for x in arguments_of(late[0].graph) if is_tangent(x)]
    scaled = set[Node]().union(*reached)
    # A missing gradient would reach the body as zeros, which may meet an infinity there.
    if len({tuple(x in each for each in reached) for x in given if x in scaled}) > 1:
        raise Unchunkable("several results send them gradients")
    if early := earlies.plan(region, backward, scaled):
        return [(extract(region, region.sinks, known=[early.scale]), early)]

    products: list[torch.Tensor] = [traced(x) for x in region.products]
    rule.require_repeatable(products)
    forward = extract(region, [x for x in region.sinks if x not in late], also_wanted=given)
    return [(backward, None), (forward, None)]
