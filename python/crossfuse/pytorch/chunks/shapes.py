"""Comparing traced shapes without guards, and naming their sizes in a graph."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

import sympy
import torch
from torch.fx import Graph, Node

from crossfuse.pytorch.graphs import traced
from crossfuse.pytorch.tensors import obstacle
from crossfuse.pytorch.torch_internals import formula

_OPERATORS = {sympy.Add: operator.add, sympy.Mul: operator.mul}


class Unchunkable(Exception):
    """The rows of the logits cannot be taken apart, or it would not pay. The message says why."""


def shape_of(node: Node) -> list[sympy.Expr]:
    if reason := obstacle(traced(node)):
        raise Unchunkable(f"{node.name} is no tensor for a kernel, since {reason}")
    return [formula(size) for size in traced(node).shape]


def aligned(operand: Node, rank: int) -> list[sympy.Expr]:
    """Its shape, as broadcasting extends it."""
    shape = shape_of(operand)
    return [sympy.Integer(1)] * (rank - len(shape)) + shape


def count(sizes: Iterable[sympy.Expr]) -> sympy.Expr:
    return sympy.expand(math.prod(sizes))


def size_argument(graph: Graph, size: sympy.Expr) -> int | Node:
    """It may add arithmetic on the graph's arguments, which is harmless if nothing uses it."""
    if size.is_Integer:
        return int(size)
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(traced(node), torch.SymInt) and formula(traced(node)) == size:
            return node
    if size.func not in _OPERATORS:
        raise Unchunkable(f"the size {size} does not follow from the graph's arguments")

    def combine(*parts: int | Node) -> Node:
        op, start = _OPERATORS[size.func], next(x for x in graph.nodes if x.op != "placeholder")
        with graph.inserting_after(max(start.prev, *(x for x in parts if isinstance(x, Node)))):
            node = graph.call_function(op, parts)
        node.meta["val"] = op(*(traced(x) if isinstance(x, Node) else x for x in parts))
        return node

    return functools.reduce(combine, [size_argument(graph, part) for part in size.args])


def shape_argument(graph: Graph, shape: Iterable[sympy.Expr]) -> list[int | Node]:
    """For a view, which can work out one size for itself."""
    sizes: list[int | Node] = []
    for size in shape:
        is_spared = not size.is_Integer and -1 not in sizes
        sizes.append(-1 if is_spared else size_argument(graph, size))
    return sizes
