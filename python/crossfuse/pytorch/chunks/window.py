"""A slice of the logits' rows, such as `logits[:, :-1]`.

A loop still takes every row. What belongs to the slice's rows is padded with zeros on its way in,
and cut on its way out.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import sympy
import torch
from torch.fx import Node

from crossfuse.pytorch.chunks.shapes import Unchunkable, count, shape_of, size_argument
from crossfuse.pytorch.graphs import add_call

aten = torch.ops.aten
_DEFAULT_PLACE: list[Any] = [0, None, None, 1]  # A slice's dim, start, end and step.


@dataclasses.dataclass(frozen=True)
class Window:
    """All the rows are an array of `outer` by `length` by `inner`, of which this is a slice."""

    outer: sympy.Expr
    length: sympy.Expr
    inner: sympy.Expr
    start: int
    taken: sympy.Expr
    sizes: list[int | Node] = dataclasses.field(compare=False)  # The four, as the ops' arguments.

    @staticmethod
    def of(whole: Node, part: Node, class_dim: int, place: tuple[Any, ...]) -> Window:
        """`place` has the further arguments of the slice."""
        dim, start, _, step = list(place) + _DEFAULT_PLACE[len(place) :]
        shape, dim = shape_of(whole), dim % len(shape_of(whole))
        if dim == class_dim or step != 1 or not isinstance(start := start or 0, int) or start < 0:
            raise Unchunkable("a slice of them is no run of rows from a fixed start")
        shape[class_dim] = sympy.Integer(1)
        sizes = count(shape[:dim]), shape[dim], count(shape[dim + 1 :]), shape_of(part)[dim]
        return Window(*sizes[:3], start, sizes[3], [size_argument(whole.graph, x) for x in sizes])

    @property
    def rows(self) -> sympy.Expr:
        return count([self.outer, self.taken, self.inner])

    def pad(self, x: Node) -> Node:
        """From one element for each of the window's rows, to a column for all the rows."""
        graph, (outer, _, inner, taken) = x.graph, self.sizes
        x = add_call(graph, aten.clone.default, x, memory_format=torch.contiguous_format)
        x = add_call(graph, aten.view.default, x, [outer, taken, inner])
        after = size_argument(graph, self.length - self.taken - self.start)
        x = add_call(graph, aten.constant_pad_nd.default, x, [0, 0, self.start, after])
        return add_call(graph, aten.view.default, x, [-1, 1])

    def mask(self, like: Node) -> Node:
        """A column that is true for the window's rows, on the device of `like`."""
        graph, (outer, _, inner, taken) = like.graph, self.sizes
        ones = add_call(graph, aten.new_ones.default, like, [outer, taken, inner], dtype=torch.bool)
        return self.pad(ones)

    def cut(self, x: Node) -> Node:
        graph, (outer, length, inner, _) = x.graph, self.sizes
        x = add_call(graph, aten.view.default, x, [outer, length, inner])
        end = size_argument(graph, self.start + self.taken)
        x = add_call(graph, aten.slice.Tensor, x, 1, self.start, end)
        return add_call(graph, aten.clone.default, x, memory_format=torch.contiguous_format)
