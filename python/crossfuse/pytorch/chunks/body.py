"""Restating a region's ops for one chunk of rows.

Each op keeps its types, and so its rounding, and loses its shape: in the body a tensor is rows by
classes, rows by 1, 1 by classes, or a product's operand or result.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from crossfuse.pytorch.chunks import region as regions
from crossfuse.pytorch.chunks.region import PRODUCTS, Region, Unchunkable, aligned, count, shape_of
from crossfuse.pytorch.graphs import descendants, traced
from crossfuse.pytorch.operators import named_arguments, overloads
from crossfuse.pytorch.torch_internals import get_computation_dtype

aten = torch.ops.aten
_REDUCTIONS = frozenset(overloads("sum.dim_IntList mean.dim amax amin argmax argmin"))
_SUMS = frozenset(overloads("sum sum.dim_IntList"))
_CONSTANTS = frozenset(overloads("arange scalar_tensor"))


class Role(enum.Enum):
    ROWS = enum.auto()  # Each chunk takes its own rows.
    CLASSES = enum.auto()  # Each takes it all, as one row.
    WHOLE = enum.auto()  # Each takes it as it is.


class Operand(NamedTuple):
    role: Role
    columns: int | None = None  # The dim that holds no rows, if there is one.


@dataclass(frozen=True)
class Body:
    """The graph takes the inputs and then the sums, adds to the sums, and returns the results."""

    graph: Graph
    inputs: list[tuple[Node, Operand]]  # Like all below, these are nodes of the outer graph.
    results: list[Node]  # They have a part for each row.
    sums: list[Node]  # They add up the rows, in at least float32.
    members: set[Node]  # All that it computes.


def extract(
    region: Region, sinks: list[Node], also_wanted: Iterable[Node] = (), known: Iterable[Node] = ()
) -> Body:
    """The body that computes `sinks`, if the nodes `known` do not wait for those.

    Whichever of `also_wanted` it computes are results too.
    """
    return _Extraction(region, sinks, descendants(sinks, known)).finish(set(also_wanted))


def is_transposed(result: Node, region: Region) -> bool:
    """Whether it is a product's, and has the rows in its second dim."""
    return result.target is aten.mm.default and result.args[1] in region.class_dims


def sum_type(total: Node) -> torch.dtype:
    return get_computation_dtype(traced(total).dtype)


class _Extraction:
    def __init__(self, region: Region, sinks: list[Node], after: set[Node]) -> None:
        self._region, self._dims, self._sinks = region, region.class_dims, sinks
        # What lies between a sink and a later use of the logits must be computed in the body too.
        self._after = after
        self._graph = Graph()
        self._last_argument: Node | None = None
        self._inputs: dict[tuple[Node, Operand], Node] = {}
        self._copies: dict[Node, Node] = {}
        self._terms: dict[Node, Node] = {}

    def finish(self, wanted: set[Node]) -> Body:
        graph = self._graph
        for sink in self._sinks:
            if term := self._term(sink):
                self._terms[sink] = term
            else:
                self._copy(sink)
        for total, term in self._terms.items():
            accumulator = self._argument(f"sum_of_{total.name}")
            if term.target is aten.mm.default:
                added = self._call(total, aten.addmm.default, accumulator, *term.args)
                graph.erase_node(term)
            else:
                added = self._call(total, aten.add.Tensor, accumulator, term)
            self._call(total, aten.copy_.default, accumulator, added)
        members = {*self._copies, *self._terms}
        results = [
            node
            for node in self._copies
            if node in self._after and node not in self._dims
            if node in wanted or any(x not in members and x not in self._dims for x in node.users)
        ]
        graph.output([self._copies[node] for node in results])
        return Body(graph, list(self._inputs), results, list(self._terms), members)

    def _argument(self, name: str) -> Node:
        with self._graph.inserting_after(self._last_argument):
            self._last_argument = self._graph.placeholder(name)
        return self._last_argument

    def _call(self, origin: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        node = self._graph.call_function(op, args, kwargs)
        node.meta = dict(origin.meta)  # So that an error names the user's op and line.
        return node

    def _input(self, node: Node, role: Role, columns: int | None = None) -> Node:
        if node in self._after:
            raise Unchunkable(f"{node.name} needs every row, and the logits are used after it")
        key = node, Operand(role, columns)
        if key not in self._inputs:
            self._inputs[key] = self._argument(node.name)
        return self._inputs[key]

    def _matrix(self, node: Node, columns: int) -> Node:
        """A product's operand that has rows."""
        return self._copy(node) if node in self._dims else self._input(node, Role.ROWS, columns)

    def _whole(self, origin: Node, node: Node, transposed: bool) -> Node:
        whole = self._input(node, Role.WHOLE)
        return self._call(origin, aten.t.default, whole) if transposed else whole

    def _broadcast(self, node: Node, user: Node) -> Node:
        """An operand that is broadcast to the user's shape."""
        if node in self._dims:
            return self._copy(node)
        shape, dim = aligned(node, traced(user).dim()), self._dims.get(user)
        rows = count([size for d, size in enumerate(shape) if d != dim])
        if rows == self._region.rows:
            return self._copy(node) if node in self._after else self._input(node, Role.ROWS)
        if rows != 1:
            raise Unchunkable(f"{node.name} differs between some rows and not between others")
        return self._constant(node) or self._input(
            node, Role.CLASSES if traced(node).dim() else Role.WHOLE
        )

    def _constant(self, node: Node) -> Node | None:
        """The classes' positions are better computed than loaded, and a zero is better known."""
        if node.op == "call_function" and regions.is_reshape(node):
            return self._constant(node.args[0]) if traced(node.args[0]).dim() == 1 else None
        if node.target not in _CONSTANTS or node.all_input_nodes:
            return None
        return self._call(node, node.target, *node.args, **node.kwargs)

    def _copy(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = self._restate(node)
        return self._copies[node]

    def _restate(self, node: Node) -> Node:
        if node in self._dims:
            return self._large(node, self._dims[node])
        if node in self._sinks:
            return self._by_row(node)
        if count(shape_of(node)) == self._region.rows:
            if regions.is_reshape(node):
                return self._copy(node.args[0])
            if regions.is_elementwise(node):
                return self._elementwise(node)
        raise Unchunkable(f"{node.target} mixes the rows, and the logits are used after it")

    def _elementwise(self, node: Node) -> Node:
        if node.target is aten.expand.default:
            return self._expanded(node)
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._broadcast(x, node))
        kept = {name: value for name, value in kwargs.items() if name != "memory_format"}
        return self._call(node, node.target, *args, **kept)

    def _expanded(self, node: Node) -> Node:
        """The body's sizes are not known yet, so it asks the logits for them."""
        if node not in self._dims:
            raise Unchunkable(f"{node.name} spreads a result of some rows over others")
        logits = self._copy(self._region.products[0])
        sizes = [self._call(node, aten.sym_size.int, logits, dim) for dim in (0, 1)]
        return self._call(node, node.target, self._broadcast(node.args[0], node), sizes)

    def _large(self, node: Node, dim: int) -> Node:
        if node.op == "placeholder":
            return self._input(node, Role.ROWS, dim)
        if regions.is_relayout(node):
            return self._copy(node.args[0])
        if node.target is aten._log_softmax.default:
            return self._call(node, node.target, self._copy(node.args[0]), 1, node.args[2])
        if node.target not in PRODUCTS:
            return self._elementwise(node)
        *bias, a, b = node.args
        rows, weight = (a, b) if dim == 1 else (b, a)
        operands = [self._broadcast(x, node) for x in bias]
        operands += self._input(rows, Role.ROWS, dim), self._whole(node, weight, dim == 0)
        return self._call(node, node.target, *operands, **node.kwargs)

    def _by_row(self, node: Node) -> Node:
        """A sink that removes the classes."""
        if node.target is aten.mm.default:
            a, b = node.args
            if self._dims.get(a) == 1 and b not in self._dims:
                return self._call(node, node.target, self._copy(a), self._whole(node, b, False))
            if self._dims.get(b) == 0 and a not in self._dims:
                return self._call(node, node.target, self._copy(b), self._whole(node, a, True))
        elif node.target is aten.gather.default:
            x, dim, index = node.args[:3]
            is_label = index not in self._dims and shape_of(index)[dim] == 1
            if is_label and self._dims.get(x) == dim % traced(x).dim():
                labels = self._broadcast(index, x)
                if count(shape_of(index)) == self._region.rows:
                    return self._call(node, node.target, self._copy(x), 1, labels)
        elif node.target in _REDUCTIONS and _reduced_dims(node) == {self._dims[node.args[0]]}:
            dim = 1 if node.target in (aten.argmax.default, aten.argmin.default) else [1]
            options = {name: x for name, x in node.kwargs.items() if name == "dtype"}
            return self._call(node, node.target, self._copy(node.args[0]), dim, True, **options)
        raise Unchunkable(f"{node.target} uses the logits")

    def _term(self, node: Node) -> Node | None:
        """One chunk's part of a sink that adds up the rows."""

        def widened(x: Node) -> Node:
            if sum_type(node) == traced(node).dtype:
                return x
            return self._call(node, aten._to_copy.default, x, dtype=sum_type(node))

        if node.target is aten.mm.default:
            a, b = node.args
            if self._dims.get(a) == 0 and self._dims.get(b, 1) == 1:
                left, right = self._copy(a), self._matrix(b, 1)
            elif self._dims.get(b) == 1 and a not in self._dims:
                left, right = self._matrix(a, 0), self._copy(b)
            else:
                return None
            left = self._call(node, aten.t.default, widened(left))
            return self._call(node, node.target, left, widened(right))
        if node.target not in _SUMS or traced(x := node.args[0]).dtype != traced(node).dtype:
            return None
        reduced, dim = _reduced_dims(node), self._dims[x]
        if any(d != dim and d not in reduced and n != 1 for d, n in enumerate(shape_of(x))):
            return None
        dims = [0, 1] if dim in reduced else [0]
        return self._call(node, aten.sum.dim_IntList, widened(self._copy(x)), dims, True)


def _reduced_dims(node: Node) -> set[int]:
    dims = named_arguments(node.target, node.args, node.kwargs).get("dim")
    rank = traced(node.args[0]).dim()
    return {d % rank for d in ([dims] if isinstance(dims, int) else dims or range(rank))}
