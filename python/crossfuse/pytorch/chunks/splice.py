"""Putting a loop into the outer graph, in the place of the ops that its body stands for."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.chunks import early as earlies
from crossfuse.pytorch.chunks.body import Body, is_transposed, sum_type
from crossfuse.pytorch.chunks.early import Early
from crossfuse.pytorch.chunks.loop import Loop
from crossfuse.pytorch.chunks.region import Region, Unchunkable
from crossfuse.pytorch.graphs import add_call, ancestors, arguments_of, traced
from crossfuse.pytorch.operators import is_collective, is_draw
from crossfuse.pytorch.tensors import is_dense
from crossfuse.pytorch.torch_internals import formula, is_in_backward

aten = torch.ops.aten


class Splice:
    """Making one raises Unchunkable or changes nothing, and `apply` then cannot fail."""

    def __init__(self, region: Region, body: Body, early: Early | None = None) -> None:
        self._region, self._body, self._early = region, body, early
        self._outputs = body.results + body.sums
        self._place = min(self._outputs)
        self._graph = self._place.graph
        if not all(is_dense(x, range(x.dim())) for x in map(traced, self._outputs)):
            raise Unchunkable("a tensor that is made of them is not contiguous")
        self._shapes = {x: self._sizes(traced(x).shape, spare=1) for x in self._outputs}
        self._sum_shapes = [self._sizes(_matrix_shape(x), spare=0) for x in body.sums]
        for node in self._stragglers():
            if is_draw(node) or is_collective(node.target) or node.is_impure():
                raise Unchunkable(f"{node.target} would have to run earlier")

    def _sizes(self, shape: Any, spare: int) -> list[int | Node]:
        """As the arguments of an op, of which `spare` may be -1."""
        numbers = [x for x in arguments_of(self._graph) if isinstance(traced(x), torch.SymInt)]
        known = {formula(traced(x)): x for x in reversed(numbers)}
        sizes = [int(n) if n.is_Integer else known.get(n, -1) for n in map(formula, shape)]
        if sizes.count(-1) > spare:
            raise Unchunkable("their sizes are not among the graph's arguments")
        return sizes

    def _stragglers(self) -> list[Node]:
        """What the loop needs, and the graph computes only after the loop's place."""
        copied = {self._early.scale, *self._early.ahead} if self._early else set()
        needed = {node for node, _ in self._body.inputs}
        if self._early:
            needed.update(*(node.all_input_nodes for node in self._early.ahead))
        return ancestors(needed - copied, lambda node: node > self._place)

    def apply(self, make_loop: Callable[[Body], Loop]) -> None:
        graph, body, early = self._graph, self._body, self._early
        for node in self._stragglers():
            self._place.prepend(node)
        with graph.inserting_before(self._place):
            copies = earlies.copy_ahead(early, graph) if early else {}
            inputs = [copies.get(node, node) for node, _ in body.inputs]
            loop = graph.call_function(make_loop(body), (inputs, self._sum_shapes))
            loop.meta["val"] = [*map(self._traced_matrix, self._outputs)]
            items = [
                graph.call_function(operator.getitem, (loop, i)) for i in range(len(self._outputs))
            ]
        for item, meta in zip(items, traced(loop), strict=True):
            item.meta["val"] = meta
        for node in (loop, *items):
            internals.set_side(node, backward=is_in_backward(self._place))
        for old, item in zip(self._outputs, items, strict=True):
            previous = old.prev
            with graph.inserting_before(old):
                old.replace_all_uses_with(self._restored(item, old))
            while (previous := previous.next) is not old:
                internals.set_side(previous, backward=is_in_backward(old))

    def _traced_matrix(self, node: Node) -> torch.Tensor:
        meta = traced(node)
        with internals.tracing_like(meta):
            if node in self._body.sums:
                return meta.new_empty(_matrix_shape(node), dtype=sum_type(node))
            if node.target is not aten.mm.default:
                return meta.new_empty(meta.numel(), 1)
            return meta.new_empty(meta.shape[:: -1 if is_transposed(node, self._region) else 1])

    def _restored(self, matrix: Node, old: Node) -> Node:
        """One of the loop's matrices, with the value, the type and the shape of the old node."""
        graph = self._graph
        if self._early and is_in_backward(old):
            factor = earlies.multiplier(self._early, graph, by_row=old in self._body.results)
            matrix = add_call(graph, aten.mul.Tensor, matrix, factor)
        if traced(matrix).dtype != traced(old).dtype:
            matrix = add_call(graph, aten._to_copy.default, matrix, dtype=traced(old).dtype)
        if old.target is not aten.mm.default:
            matrix = add_call(graph, aten.view.default, matrix, self._shapes[old])
        elif old in self._body.results and is_transposed(old, self._region):
            matrix = add_call(graph, aten.t.default, matrix)
            layout = {"memory_format": torch.contiguous_format}
            matrix = add_call(graph, aten.clone.default, matrix, **layout)
        return matrix


def _matrix_shape(total: Node) -> Any:
    meta = traced(total)
    return meta.shape if total.target is aten.mm.default else (1, meta.numel())
