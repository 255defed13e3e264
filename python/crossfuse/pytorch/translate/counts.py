"""Has a graph compute each size that depends on data before the op whose result has that size.

    y: f32[u0] = x[mask]          =>          u0 = result_size(mask, "nonzero").item()
                                              y: f32[u0] = x[nonzero(mask)[:, 0]]

The graph is then cut after the `item`, and the op is fused with what follows like any other.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from crossfuse.pytorch.graphs import add_call, traced, traced_tensors
from crossfuse.pytorch.operators import named_arguments, overloads
from crossfuse.pytorch.tensors import obstacle
from crossfuse.pytorch.torch_internals import formula, tracing_like
from crossfuse.pytorch.translate.ops.selection import RESULT_SIZE

aten = torch.ops.aten
ITEM = aten._local_scalar_dense.default
_SORTED_UNIQUE = overloads("_unique _unique2")
_COUNTED = overloads("nonzero repeat_interleave.Tensor bincount unique_consecutive")


def _with_value(graph: Graph, value: Any, op: Any, *args: Any) -> Node:
    """Tracing the op again would make a new symbol for its size."""
    node = graph.call_function(op, args)
    node.meta["val"] = value
    return node


def _positions(graph: Graph, mask: Node, count: torch.SymInt) -> list[Node]:
    meta = traced(mask)
    with tracing_like(meta):
        value = meta.new_empty((count, meta.dim()), dtype=torch.int64)
    found = _with_value(graph, value, aten.nonzero.default, mask)
    return [add_call(graph, aten.select.int, found, 1, dim) for dim in range(meta.dim())]


def _is_mask(index: Node | None) -> bool:
    return index is not None and traced(index).dtype in (torch.bool, torch.uint8)


def _index_by_positions(graph: Graph, node: Node) -> None:
    x, indices = node.args
    given = [dim for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and _is_mask(mask := indices[given[0]]) and traced(mask).dim():
        positions = _positions(graph, mask, traced(node).shape[given[0]])
        node.args = x, [*indices[: given[0]], *positions]


def _select_by_positions(graph: Graph, node: Node) -> None:
    zero = add_call(graph, aten.logical_and.default, *node.args)
    shape = [add_call(graph, aten.sym_size.int, zero, d) for d in range(traced(zero).dim())] or [1]
    x, mask = (add_call(graph, aten.expand.default, x, shape) for x in node.args)
    node.target, node.args = aten.index.Tensor, (x, _positions(graph, mask, traced(node).shape[0]))


def _flat(graph: Graph, x: Node) -> Node:
    dense = add_call(graph, aten.clone.default, x, memory_format=torch.contiguous_format)
    return add_call(graph, aten.view.default, dense, [-1])


def _unique_of_sorted(graph: Graph, node: Node) -> None:
    named = named_arguments(node.target, node.args, node.kwargs)
    wanted = [named.get(name, False) for name in ("return_inverse", "return_counts")]
    x, results = node.args[0], traced(node)
    both = add_call(graph, aten.sort.stable, _flat(graph, x), stable=True)
    ordered, order = (add_call(graph, operator.getitem, both, i) for i in (0, 1))
    with tracing_like(results[0]):
        nothing = traced(order).new_empty(0)
        inverse = torch.empty_like(traced(order)) if wanted[0] else nothing
    value = results[0], inverse, results[2] if wanted[1] else nothing
    runs = _with_value(graph, value, aten.unique_consecutive.default, ordered, *wanted)
    for user in list(node.users):
        new = _with_value(graph, value[user.args[1]], operator.getitem, runs, user.args[1])
        if user.args[1] == 1 and wanted[0]:
            shape = [add_call(graph, aten.sym_size.int, x, d) for d in range(traced(x).dim())]
            new = add_call(graph, aten.scatter.src, new, 0, order, new)
            new = add_call(graph, aten.view.default, new, shape)
        user.replace_all_uses_with(new)
        graph.erase_node(user)


def _count_first(graph: Graph, node: Node, size: torch.SymInt) -> None:
    named = named_arguments(node.target, node.args, node.kwargs)
    if named.get("dim") is None and named.get("weights") is None:
        name = node.target.overloadpacket.__name__
        counted = add_call(graph, RESULT_SIZE, node.args[0], name, named.get("minlength", 0))
        _with_value(graph, size, ITEM, counted)


def _is_plain(node: Node) -> bool:
    return not any(map(obstacle, traced_tensors(*node.all_input_nodes)))


def has_any(graph: Graph) -> bool:
    return any(free_unbacked_symbols(x) for x in traced_tensors(*graph.nodes) if not obstacle(x))


def expose(graph: Graph) -> None:
    rewrites = {
        aten.index.Tensor: _index_by_positions,
        aten.masked_select.default: _select_by_positions,
    }
    rewrites |= dict.fromkeys(_SORTED_UNIQUE, _unique_of_sorted)
    for node in list(graph.nodes):
        if node.op == "call_function" and node.target in rewrites and _is_plain(node):
            with graph.inserting_before(node):
                rewrites[node.target](graph, node)
            if node.target in _SORTED_UNIQUE:
                graph.erase_node(node)

    known: set[Any] = set()
    for node in list(graph.nodes):
        if node.target in _COUNTED and _is_plain(node):
            size = traced_tensors(node)[0].shape[0]
            if formula(size) in set(free_unbacked_symbols(size)) - known:
                with graph.inserting_before(node):
                    _count_first(graph, node, size)
        held = [x for x in traced_tensors(node) if x.layout == torch.strided]
        known |= set(free_unbacked_symbols(traced(node) if node.target is ITEM else held))
