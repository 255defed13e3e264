"""Putting a loop into the outer graph, in the place of the ops that its body stands for."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.chunks import early as earlies
from crossfuse.pytorch.chunks.body import Body, Operand, Role, is_transposed, sum_type
from crossfuse.pytorch.chunks.early import Early
from crossfuse.pytorch.chunks.loop import Loop
from crossfuse.pytorch.chunks.region import PLAIN_PRODUCTS, Region
from crossfuse.pytorch.chunks.shapes import (
    Unchunkable,
    count,
    shape_argument,
    shape_of,
)
from crossfuse.pytorch.graphs import add_call, ancestors, traced
from crossfuse.pytorch.operators import is_collective, is_draw
from crossfuse.pytorch.tensors import is_dense
from crossfuse.pytorch.torch_internals import is_in_backward

aten = torch.ops.aten


class Splice:
    """Making one may raise Unchunkable, and changes no result. `apply` cannot fail."""

    def __init__(self, region: Region, body: Body, early: Early | None = None) -> None:
        self._region, self._body, self._early = region, body, early
        self._outputs = body.results + body.sums
        self._place = min(self._outputs)
        graph = self._graph = self._place.graph
        if not all(is_dense(x, range(x.dim())) for x in map(traced, self._outputs)):
            raise Unchunkable("a tensor that is made of them is not contiguous")
        self._shapes = {x: shape_argument(graph, shape_of(x)) for x in self._outputs}
        for node in self._stragglers():
            if is_draw(node) or is_collective(node.target) or node.is_impure():
                raise Unchunkable(f"{node.target} would have to run earlier")

    def _stragglers(self) -> list[Node]:
        """What the loop needs, and the graph computes only after the loop's place."""
        needed = set(self._body.given)
        if early := self._early:
            needed.update(*(node.all_input_nodes for node in early.ahead))
            needed -= {early.scale, *early.ahead}
        return ancestors(needed, lambda node: node > self._place)

    @contextlib.contextmanager
    def _before(self, node: Node) -> Iterator[None]:
        """What is added belongs to the forward or to the backward, as the node does."""
        added = node.prev
        with self._graph.inserting_before(node):
            yield
        while (added := added.next) is not node:
            internals.set_side(added, backward=is_in_backward(node))

    def apply(self, loop: Loop) -> None:
        graph, body, items = self._graph, self._body, []
        for node in self._stragglers():
            self._place.prepend(node)
        with self._before(self._place):
            copies = earlies.copy_ahead(self._early, graph) if self._early else {}
            inputs = [self._input(copies.get(x, x), operand) for x, operand in body.inputs]
            call = graph.call_function(loop, tuple(inputs))
            call.meta["val"] = [*map(self._traced_matrix, self._outputs)]
            for i, meta in enumerate(traced(call)):
                items.append(graph.call_function(operator.getitem, (call, i)))
                items[-1].meta["val"] = meta
        for old, item in zip(self._outputs, items, strict=True):
            with self._before(old):
                old.replace_all_uses_with(self._restored(item, old))

    def _input(self, node: Node | None, operand: Operand) -> Node:
        window = self._region.window
        if node is None:
            assert window
            return window.mask(self._region.products[0].args[-1])
        return self._for_all_rows(node) if operand == Operand(Role.ROWS) else node

    def _for_all_rows(self, x: Node) -> Node:
        """A column, from a tensor with an element for each row, or for each of the window's."""
        if (window := self._region.window) and window.rows == count(shape_of(x)):
            return window.pad(x)
        x = add_call(self._graph, aten.clone.default, x, memory_format=torch.contiguous_format)
        return add_call(self._graph, aten.view.default, x, [-1, 1])

    def _traced_matrix(self, node: Node) -> torch.Tensor:
        meta, logits = traced(node), self._region.products[0]
        with internals.tracing_like(meta):
            if node in self._body.sums:
                shape = meta.shape[-2:] if node.target in PLAIN_PRODUCTS else (1, meta.numel())
                return meta.new_empty(shape, dtype=sum_type(node))
            rows = traced(logits).select(self._region.class_dims[logits], 0).numel()
            if node.target not in PLAIN_PRODUCTS:
                return meta.new_empty(rows, 1)
            return meta.new_empty(rows, meta.shape[-2 if is_transposed(node, self._region) else -1])

    def _restored(self, matrix: Node, old: Node) -> Node:
        """One of the loop's matrices, with the value, the type and the shape of the old node."""
        graph, by_row, window = self._graph, old in self._body.results, self._region.window
        if (early := self._early) and is_in_backward(old):
            columns = [self._for_all_rows(x) for x in early.factors if x < old]
            factor = earlies.multiplier(early.scale, columns, by_row)
            matrix = add_call(graph, aten.mul.Tensor, matrix, factor)
        if traced(matrix).dtype != traced(old).dtype:
            matrix = add_call(graph, aten._to_copy.default, matrix, dtype=traced(old).dtype)
        shape = self._shapes[old]
        if by_row and is_transposed(old, self._region):
            matrix = add_call(graph, aten.view.default, matrix, [*shape[:-2], *shape[:-3:-1]])
            matrix = add_call(graph, aten.transpose.int, matrix, -1, -2)
            layout = {"memory_format": torch.contiguous_format}
            return add_call(graph, aten.clone.default, matrix, **layout)
        is_column = by_row and old.target not in PLAIN_PRODUCTS
        if is_column and window and window.rows == count(shape_of(old)):
            matrix = window.cut(matrix)
        return add_call(graph, aten.view.default, matrix, shape)
