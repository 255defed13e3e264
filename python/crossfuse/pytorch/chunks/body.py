"""Restating a region's ops for one chunk of rows.

Each op keeps its types, and so its rounding, and loses its shape: in the body a tensor is rows by
classes, rows by 1, 1 by classes, or a product's operand or result.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from crossfuse.pytorch.chunks import region as regions
from crossfuse.pytorch.chunks.region import PLAIN_PRODUCTS, PRODUCTS, SOFTMAXES, Region
from crossfuse.pytorch.chunks.shapes import Unchunkable, aligned, count, shape_of
from crossfuse.pytorch.graphs import descendants, traced
from crossfuse.pytorch.operators import named_arguments, overloads
from crossfuse.pytorch.torch_internals import formula, get_computation_dtype

aten = torch.ops.aten
_REDUCTIONS = frozenset(overloads("sum.dim_IntList mean.dim amax amin argmax argmin"))
_SUMS = frozenset(overloads("sum sum.dim_IntList"))
_CONSTANTS = frozenset(overloads("arange scalar_tensor"))


class Role(enum.Enum):
    ROWS = enum.auto()  # Each chunk takes its own rows.
    CLASSES = enum.auto()  # Each takes it all, as one row.
    WHOLE = enum.auto()  # Each takes it as it is, or one matrix of a batch that repeats it.


class Operand(NamedTuple):
    role: Role
    columns: int | None = None  # The dim that holds no rows, if there is one.


@dataclass(frozen=True)
class Body:
    """The graph takes the inputs, and returns the results and then one chunk's part of each sum."""

    graph: Graph
    # These are nodes of the outer graph. An input of None is the mask of the region's window.
    inputs: list[tuple[Node | None, Operand]]
    results: list[Node]  # They have a part for each row.
    sums: list[Node]  # They add up the rows, in at least float32.
    members: set[Node]  # All that it computes.

    @property
    def given(self) -> list[Node]:
        return [node for node, _ in self.inputs if node]


def extract(
    region: Region, sinks: list[Node], also_wanted: Iterable[Node] = (), known: Iterable[Node] = ()
) -> Body:
    """The body that computes `sinks`, if the nodes `known` do not wait for those.

    Whichever of `also_wanted` it computes are results too.
    """
    return _Extraction(region, sinks, descendants(sinks, known)).finish(set(also_wanted))


def is_transposed(result: Node, region: Region) -> bool:
    """Whether it is a product's, and has the rows in its last dim."""
    return result.target in PLAIN_PRODUCTS and result.args[1] in region.class_dims


def sum_type(total: Node) -> torch.dtype:
    return get_computation_dtype(traced(total).dtype)


class _Extraction:
    def __init__(self, region: Region, sinks: list[Node], after: set[Node]) -> None:
        self._region, self._dims, self._sinks = region, region.class_dims, sinks
        # What lies between a sink and a later use of the logits must be computed in the body too.
        self._after = after
        self._graph = Graph()
        self._last_argument: Node | None = None
        self._inputs: dict[tuple[Node | None, Operand], Node] = {}
        self._copies: dict[Node, Node] = {}
        self._mapped: set[Node] = set()  # The body's elementwise nodes.
        self._class_vectors: set[Node] = set()  # The body's nodes that are 1 by classes.

    def finish(self, wanted: set[Node]) -> Body:
        terms = {sink: term for sink in self._sinks if (term := self._term(sink))}
        for sink in self._sinks:
            if sink not in terms:
                self._copy(sink)
        members = {*self._copies, *terms}
        results = [
            node
            for node in self._copies
            if node in self._after and node not in self._dims
            if node in wanted or any(x not in members and x not in self._dims for x in node.users)
        ]
        self._graph.output([*(self._copies[node] for node in results), *terms.values()])
        return Body(self._graph, list(self._inputs), results, list(terms), members)

    def _argument(self, name: str) -> Node:
        with self._graph.inserting_after(self._last_argument):
            self._last_argument = self._graph.placeholder(name)
        return self._last_argument

    def _call(self, origin: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        node = self._graph.call_function(op, args, kwargs)
        node.meta = dict(origin.meta)  # So that an error names the user's op and line.
        return node

    # Operands.

    def _input(self, node: Node | None, role: Role, columns: int | None = None) -> Node:
        if node in self._after:
            raise Unchunkable(f"{node} needs every row, and they are used again after it")
        key = node, Operand(role, columns)
        if key not in self._inputs:
            self._inputs[key] = self._argument(f"{node or 'is_in_window'}_{len(self._inputs)}")
        return self._inputs[key]

    def _weight(self, product: Node, node: Node, transposed: bool) -> Node:
        meta = traced(node)
        if meta.dim() == 3 and formula(meta.shape[0]) != 1 and formula(meta.stride(0)) != 0:
            raise Unchunkable(f"{product.name} has a batch of weights")
        weight = self._input(node, Role.WHOLE)
        return self._call(product, aten.t.default, weight) if transposed else weight

    def _broadcast(self, node: Node, user: Node) -> Node:
        """An operand that is broadcast to the user's shape."""
        if node in self._dims:
            return self._copy(node)
        shape, dim = aligned(node, traced(user).dim()), self._dims.get(user)
        rows = count(size for d, size in enumerate(shape) if d != dim)
        if rows == count(size for d, size in enumerate(shape_of(user)) if d != dim):
            return self._copy(node) if node in self._after else self._input(node, Role.ROWS)
        if rows != 1:
            raise Unchunkable(f"{node.name} differs between some rows and not between others")
        role = Role.CLASSES if traced(node).dim() else Role.WHOLE
        operand = self._constant(node) or self._input(node, role)
        if dim is not None and shape[dim] != 1:
            self._class_vectors.add(operand)
        return operand

    def _constant(self, node: Node) -> Node | None:
        """The classes' positions are better computed than loaded, and a zero is better known."""
        if node.op == "call_function" and regions.is_reshape(node):
            return self._constant(node.args[0]) if traced(node.args[0]).dim() == 1 else None
        if node.target not in _CONSTANTS or node.all_input_nodes:
            return None
        return self._call(node, node.target, *node.args, **node.kwargs)

    def _label(self, node: Node, large: Node, dim: int) -> Node:
        """An operand that has one element for each row of `large`, along whose `dim` it works."""
        shape, class_dim = shape_of(large), self._dims[large]
        shape[class_dim] = 1
        if dim % len(shape) != class_dim or shape_of(node) != shape:
            raise Unchunkable(f"{node.name} does not pick one class of each row")
        return self._broadcast(node, large)

    def _size(self, origin: Node, dim: int) -> Node:
        """The body's sizes are not known yet, so it asks the logits for them."""
        return self._call(origin, aten.sym_size.int, self._copy(self._region.products[0]), dim)

    # Ops.

    def _copy(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = self._restate(node)
        return self._copies[node]

    def _restate(self, node: Node) -> Node:
        if node in self._dims:
            return self._large(node, self._dims[node])
        if node in self._sinks:
            return self._by_row(node)
        if self._region.has_one_for_each_row(count(shape_of(node))):
            if regions.is_reshape(node):
                return self._copy(node.args[0])
            if regions.is_elementwise(node) and node.target is not aten.expand.default:
                return self._elementwise(node)
        raise Unchunkable(f"{node.target} mixes the rows, and they are used again after it")

    def _elementwise(self, node: Node) -> Node:
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._broadcast(x, node))
        kept = {name: value for name, value in kwargs.items() if name != "memory_format"}
        self._mapped.add(copy := self._call(node, node.target, *args, **kept))
        return copy

    def _large(self, node: Node, dim: int) -> Node:
        op, args = node.target, node.args
        if node.op == "placeholder":
            return self._input(node, Role.ROWS, dim)
        if regions.is_relayout(node) or op is aten.slice.Tensor:
            return self._copy(args[0])
        if op in SOFTMAXES:
            return self._call(node, op, self._copy(args[0]), 1, args[2])
        if op is aten.expand.default:
            sizes = [self._size(node, 0), self._size(node, 1)]
            return self._call(node, op, self._broadcast(args[0], node), sizes)
        if op is aten.slice_scatter.default:  # A slice's gradient.
            if shape_of(args[1]) == shape_of(node):
                return self._copy(args[1])
            return self._or_zero(node, self._input(None, Role.ROWS), self._copy(args[1]))
        if op is aten.scatter_add.default:  # A gather's gradient.
            labels, values = (self._label(x, node, args[1]) for x in args[2:])
            size, device = self._size(node, 1), traced(node).device
            classes = self._call(node, aten.arange.default, size, device=device)
            return self._or_zero(node, self._call(node, aten.eq.Tensor, classes, labels), values)
        if op not in PRODUCTS:
            return self._elementwise(node)
        *bias, a, b = args
        if (side := dim - traced(node).dim()) < -2:
            raise Unchunkable(f"the classes are the batch of {node.name}")
        rows, weight = (a, b) if side == -1 else (b, a)
        operands = [self._broadcast(x, node) for x in bias]
        operands += self._input(rows, Role.ROWS, dim), self._weight(node, weight, side == -2)
        return self._call(node, op if bias else aten.mm.default, *operands, **node.kwargs)

    def _or_zero(self, origin: Node, holds: Node, x: Node) -> Node:
        placement = {"dtype": traced(origin).dtype, "device": traced(origin).device}
        zero = self._call(origin, aten.scalar_tensor.default, 0, **placement)
        return self._call(origin, aten.where.self, holds, x, zero)

    def _side(self, operand: Node) -> int | None:
        """For a product's operand that is large, its class dim from the end."""
        if operand not in self._dims:
            return None
        self._require_all_rows(operand)
        return int(self._dims[operand] - traced(operand).dim())

    def _require_all_rows(self, large: Node) -> None:
        if self._region.rows_of(large) != self._region.rows:
            raise Unchunkable("a slice of them is multiplied or added up")

    def _by_row(self, node: Node) -> Node:
        """A sink that removes the classes."""
        op, args = node.target, node.args
        if op in PLAIN_PRODUCTS:
            if (sides := [*map(self._side, args)]) in ([-1, None], [None, -2]):
                large, weight = args if sides[0] else reversed(args)
                weight = self._weight(node, weight, transposed=not sides[0])
                return self._call(node, aten.mm.default, self._copy(large), weight)
        elif op is aten.gather.default and args[0] in self._dims:
            return self._picked(node, self._copy(args[0]), self._label(args[2], *args[:2]))
        elif op in _REDUCTIONS and _reduced_dims(node) == {self._dims[args[0]]}:
            dim = 1 if op in (aten.argmax.default, aten.argmin.default) else [1]
            options = {name: x for name, x in node.kwargs.items() if name == "dtype"}
            return self._call(node, op, self._copy(args[0]), dim, True, **options)
        raise Unchunkable(f"{op} uses them")

    def _picked(self, gather: Node, x: Node, labels: Node) -> Node:
        """Gathers ahead of the body's elementwise ops, so that those may overwrite the logits."""

        @functools.cache
        def pick(x: Node) -> Node:
            if x in self._class_vectors:
                column = self._call(gather, aten.view.default, x, [-1, 1])
                return self._call(gather, aten.gather.default, column, 0, labels)
            if x not in large:
                return x
            if x not in self._mapped:
                return self._call(gather, aten.gather.default, x, 1, labels)
            args, kwargs = map_arg((x.args, x.kwargs), pick)
            return self._call(x, x.target, *args, **kwargs)

        large = {self._copies[node] for node in self._dims.keys() & self._copies.keys()}
        return pick(x)

    def _term(self, node: Node) -> Node | None:
        """One chunk's part of a sink that adds up the rows."""

        def widened(x: Node) -> Node:
            if sum_type(node) == traced(node).dtype:
                return x
            return self._call(node, aten._to_copy.default, x, dtype=sum_type(node))

        if node.target in PLAIN_PRODUCTS and count(shape_of(node)[:-2]) == 1:
            (a, b), sides = node.args, [*map(self._side, node.args)]
            if sides not in ([-2, None], [None, -1]):
                return None
            left = self._copy(a) if sides[0] else self._input(a, Role.ROWS, -2)
            right = self._copy(b) if sides[1] else self._input(b, Role.ROWS, -1)
            left = self._call(node, aten.t.default, widened(left))
            return self._call(node, aten.mm.default, left, widened(right))
        if node.target not in _SUMS or traced(x := node.args[0]).dtype != traced(node).dtype:
            return None
        reduced, dim = _reduced_dims(node), self._dims[x]
        if any(d != dim and d not in reduced and n != 1 for d, n in enumerate(shape_of(x))):
            return None
        self._require_all_rows(x)
        dims = [0, 1] if dim in reduced else [0]
        return self._call(node, aten.sum.dim_IntList, widened(self._copy(x)), dims, True)


def _reduced_dims(node: Node) -> set[int]:
    dims = named_arguments(node.target, node.args, node.kwargs).get("dim")
    rank = traced(node.args[0]).dim()
    return {d % rank for d in ([dims] if isinstance(dims, int) else dims or range(rank))}
