"""Finding the tensors that are as large as the logits: those and all that is made of them.

Whatever its shape, each is a matrix of rows by classes. One dim holds the classes, and the others,
in order, hold the rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from crossfuse.pytorch.chunks.shapes import Unchunkable, aligned, count, shape_of, size_argument
from crossfuse.pytorch.chunks.window import Window
from crossfuse.pytorch.graphs import traced
from crossfuse.pytorch.operators import is_draw, overloads, packet_of
from crossfuse.pytorch.torch_internals import formula, original_op
from crossfuse.pytorch.translate.ops import TRANSLATIONS

aten = torch.ops.aten
PLAIN_PRODUCTS = frozenset(overloads("mm bmm"))
PRODUCTS = PLAIN_PRODUCTS | {aten.addmm.default}
SOFTMAXES = frozenset(overloads("_softmax _log_softmax"))
_RESHAPES = frozenset(
    overloads(
        """view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze alias detach clone expand
        slice.Tensor"""
    )
)
_TRANSPOSES = frozenset(overloads("t transpose.int permute"))
_ZEROS = frozenset(overloads("zeros new_zeros zeros_like"))
_SLICE, _UNSLICE = aten.slice.Tensor, aten.slice_scatter.default


@dataclass(frozen=True)
class Region:
    class_dims: dict[Node, int]
    sinks: list[Node]  # The smaller tensors that are made from those, in the graph's order.
    products: list[Node]  # Those among the large tensors.
    window: Window | None

    @property
    def rows(self) -> sympy.Expr:
        return self.rows_of(self.products[0])

    def rows_of(self, large: Node) -> sympy.Expr:
        return count(n for d, n in enumerate(shape_of(large)) if d != self.class_dims[large])

    def is_windowed(self, rows: sympy.Expr) -> bool:
        return self.window is not None and bool(rows == self.window.rows)

    def has_one_for_each_row(self, elements: sympy.Expr) -> bool:
        return bool(elements == self.rows) or self.is_windowed(elements)


def is_zero(x: object) -> bool:
    if not isinstance(x, Node):
        return bool(x == 0)
    is_filled = x.target in (aten.scalar_tensor.default, aten.full.default)
    return is_zero(x.args[-1]) if is_filled else x.target in _ZEROS


def is_reshape(node: Node) -> bool:
    """Whether it has its operand's elements, in their order."""
    return node.target in _RESHAPES and count(shape_of(node)) == count(shape_of(node.args[0]))


def is_relayout(node: Node) -> bool:
    return node.target in _TRANSPOSES or is_reshape(node)


def is_elementwise(node: Node) -> bool:
    if node.target in (aten._to_copy.default, aten.expand.default):
        return bool(traced(node).device == traced(node.args[0]).device)
    is_translated = node.target in TRANSLATIONS and not is_draw(node)
    return is_translated and torch.Tag.pointwise in getattr(node.target, "tags", ())


def logits_of(node: Node) -> tuple[Node, int] | None:
    """A log-softmax's operand and its dim, given the op or the first of its pieces."""
    is_piece = node.target is aten.amax.default
    if (packet_of(original_op(node) if is_piece else node.target)) is not aten._log_softmax:
        return None
    logits, dim = node.args[0], node.args[1][0] if is_piece else node.args[1]
    return (logits, dim % rank) if (rank := traced(logits).dim()) > 1 else None


def find(logits: Node, dim: int) -> Region:
    class_dims, pending, sinks = {logits: dim}, [logits], set[Node]()
    while pending:
        node = pending.pop()
        linked = [*_operands(node, class_dims[node])]
        for user in _readers(node):
            if (found := _dim_in_user(user, node, class_dims[node])) is None:
                sinks.add(user)
            else:
                linked.append((user, found))
        for other, found in linked:
            if other not in class_dims:
                pending.append(other)
            if class_dims.setdefault(other, found) != found:
                raise Unchunkable(f"{other.name} has its classes in two dims")
    products = sorted(x for x in class_dims if x.target in PRODUCTS)
    if not products or sinks & class_dims.keys():
        raise Unchunkable("they are not the result of a linear layer")
    region = Region(class_dims, sorted(sinks), products, _window(class_dims))
    for node in class_dims:
        rows = region.rows_of(node)
        is_whole = node.op == "placeholder" or node in products
        if not region.has_one_for_each_row(rows) or (is_whole and region.is_windowed(rows)):
            raise Unchunkable(f"{node.name} has other rows than the linear layer")
    return region


def _window(class_dims: dict[Node, int]) -> Window | None:
    """The one slice that the forward takes, and that the backward pads again."""
    windows = set()
    for node, dim in class_dims.items():
        if node.target in (_SLICE, _UNSLICE):
            is_slice = node.target is _SLICE
            whole, part = (node.args[0], node) if is_slice else (node, node.args[1])
            if shape_of(whole) != shape_of(part):
                windows.add(Window.of(whole, part, dim, node.args[1 if is_slice else 2 :]))
    if len(windows) > 1:
        raise Unchunkable("they are sliced in several ways")
    return next(iter(windows), None)


def _readers(node: Node) -> Iterator[Node]:
    """The users that need its elements. One that asks for a size gets that from elsewhere."""
    for user in list(node.users):
        if user.target is aten.sym_size.int:
            _replace(user, size_argument(node.graph, formula(traced(user))))
        elif not is_zero(user):
            yield user


def _replace(old: Node, new: int | Node) -> None:
    for user in list(old.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: new if x is old else x)
    old.graph.erase_node(old)


def _operands(node: Node, dim: int) -> Iterator[tuple[Node, int]]:
    """Those that are as large as the node, with their class dims."""
    if node.op == "placeholder" or node.target in PLAIN_PRODUCTS:
        return
    if is_relayout(node):
        yield node.args[0], _moved(node, dim, to_operand=True)
    elif node.target in SOFTMAXES or node.target is _SLICE:
        yield node.args[0], dim
    elif node.target is _UNSLICE and is_zero(node.args[0]):
        yield node.args[1], dim
    elif node.target is aten.scatter_add.default and is_zero(node.args[0]):
        return
    elif node.target is aten.addmm.default or is_elementwise(node):
        shape = shape_of(node)
        is_binary = node.target not in (aten.addmm.default, aten.expand.default)
        for operand in node.all_input_nodes if is_binary else node.args[:1]:
            if aligned(operand, len(shape)) == shape:
                yield operand, dim - len(shape) + traced(operand).dim()
    else:
        raise Unchunkable(f"{node.target} makes a tensor as large as they are")


def _dim_in_user(user: Node, node: Node, dim: int) -> int | None:
    """The user's class dim, unless it is a sink."""
    if user.op == "output":
        raise Unchunkable("they are a result")
    if is_relayout(user):
        return _moved(user, dim, to_operand=False)
    if user.target in (_SLICE, _UNSLICE):
        return dim
    is_softmax = user.target in SOFTMAXES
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
