"""Finding the tensors that are as large as the logits: those and all that is made of them.

Whatever its shape, each is a matrix of rows by classes. One dim holds the classes, and the others,
in order, hold the rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import sympy
import torch
from torch.fx import Node

from crossfuse.pytorch.graphs import traced
from crossfuse.pytorch.operators import is_draw, overloads, packet_of
from crossfuse.pytorch.tensors import obstacle
from crossfuse.pytorch.torch_internals import formula, original_op
from crossfuse.pytorch.translate.ops import TRANSLATIONS

aten = torch.ops.aten
PRODUCTS = frozenset(overloads("mm addmm"))
_RESHAPES = frozenset(
    overloads(
        "view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze alias detach clone expand"
    )
)
_TRANSPOSES = frozenset(overloads("t transpose.int permute"))


class Unchunkable(Exception):
    """The rows of the logits cannot be taken apart, or it would not pay. The message says why."""


@dataclass(frozen=True)
class Region:
    class_dims: dict[Node, int]
    rows: sympy.Expr
    sinks: list[Node]  # The smaller tensors that are made from those, in the graph's order.

    @property
    def products(self) -> list[Node]:
        return sorted(x for x in self.class_dims if x.target in PRODUCTS)


def shape_of(node: Node) -> list[sympy.Expr]:
    if reason := obstacle(traced(node)):
        raise Unchunkable(f"{node.name} is no tensor for a kernel, since {reason}")
    return [formula(size) for size in traced(node).shape]


def count(sizes: list[sympy.Expr]) -> sympy.Expr:
    return sympy.expand(math.prod(sizes))


def is_reshape(node: Node) -> bool:
    """Whether it has its operand's elements, in their order."""
    return node.target in _RESHAPES and count(shape_of(node)) == count(shape_of(node.args[0]))


def is_relayout(node: Node) -> bool:
    return node.target in _TRANSPOSES or is_reshape(node)


def is_elementwise(node: Node) -> bool:
    if node.target in (aten._to_copy.default, aten.expand.default):
        return bool(traced(node).device == traced(node.args[0]).device)
    return (
        node.target in TRANSLATIONS
        and torch.Tag.pointwise in node.target.tags
        and not is_draw(node)
    )


def aligned(operand: Node, rank: int) -> list[sympy.Expr]:
    """Its shape, as broadcasting extends it."""
    shape = shape_of(operand)
    return [sympy.Integer(1)] * (rank - len(shape)) + shape


def logits_of(node: Node) -> tuple[Node, int] | None:
    """A log-softmax's operand and its dim, given the op or the first of its pieces."""
    is_piece = (
        node.target is aten.amax.default and packet_of(original_op(node)) is aten._log_softmax
    )
    if not is_piece and node.target is not aten._log_softmax.default:
        return None
    logits, dim = node.args[0], node.args[1][0] if is_piece else node.args[1]
    return (logits, dim % rank) if (rank := traced(logits).dim()) > 1 else None


def find(logits: Node, dim: int) -> Region:
    class_dims, pending, sinks = {logits: dim}, [logits], set[Node]()
    while pending:
        node = pending.pop()
        linked = [*_operands(node, class_dims[node])]
        for user in node.users:
            if (found := _dim_in_user(user, node, class_dims[node])) is None:
                sinks.add(user)
            else:
                linked.append((user, found))
        for other, found in linked:
            if other not in class_dims:
                pending.append(other)
            if class_dims.setdefault(other, found) != found:
                raise Unchunkable(f"{other.name} has its classes in two dims")
    if sinks & class_dims.keys() or not any(x.target in PRODUCTS for x in class_dims):
        raise Unchunkable("the logits are not those of one product")
    shape = shape_of(logits)
    return Region(class_dims, count(shape[:dim] + shape[dim + 1 :]), sorted(sinks))


def _operands(node: Node, dim: int) -> Iterator[tuple[Node, int]]:
    """Those that are as large as the node, with their class dims."""
    if node.op == "placeholder" or node.target is aten.mm.default:
        return
    if is_relayout(node):
        yield node.args[0], _moved(node, dim, to_operand=True)
    elif node.target is aten._log_softmax.default:
        yield node.args[0], dim
    elif node.target is aten.addmm.default or is_elementwise(node):
        shape = shape_of(node)
        is_binary = node.target not in (aten.addmm.default, aten.expand.default)
        for operand in node.all_input_nodes if is_binary else node.args[:1]:
            if aligned(operand, len(shape)) == shape:
                yield operand, dim - len(shape) + traced(operand).dim()
    else:
        raise Unchunkable(f"{node.target} makes a tensor as large as the logits")


def _dim_in_user(user: Node, node: Node, dim: int) -> int | None:
    """The user's class dim, unless it is a sink."""
    if user.op == "output":
        raise Unchunkable("the logits are a result")
    if is_relayout(user):
        return _moved(user, dim, to_operand=False)
    is_softmax = user.target is aten._log_softmax.default
    if not (is_softmax or is_elementwise(user)):
        return None
    rank = traced(user).dim()
    if aligned(node, rank) != shape_of(user) or (is_softmax and user.args[1] % rank != dim):
        raise Unchunkable(f"{user.target} mixes the rows")
    return int(dim + rank - traced(node).dim())


def _moved(view: Node, dim: int, *, to_operand: bool) -> int:
    """Where the classes are on the other side of a view that keeps the order of the rows."""
    result, operand = shape_of(view), shape_of(view.args[0])
    if view.target in _TRANSPOSES:
        order = _permutation(view, len(operand))
        old = order[dim] if to_operand else dim
        rows = [d for d in order if d != old and operand[d] != 1]
        if rows == sorted(rows):
            return old if to_operand else order.index(old)
    else:
        here, there = (result, operand) if to_operand else (operand, result)
        for d, size in enumerate(there):
            if size == here[dim] and count(there[:d]) == count(here[:dim]):
                return d
    raise Unchunkable(f"{view.target} reorders the rows, or mixes them with the classes")


def _permutation(view: Node, rank: int) -> list[int]:
    if view.target is aten.permute.default:
        return [d % rank for d in view.args[1]]
    order, (a, b) = list(range(rank)), view.args[1:] or (0, -1)
    order[a], order[b] = order[b], order[a]
    return order
