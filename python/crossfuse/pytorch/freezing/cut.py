"""Choosing which of the values that never change are kept.

Not all should be. A quantized weight is smaller than its dequantized form, and the compiler
dequantizes it while loading. So the choice is a minimum cut: of the sets of values from which each
call can compute the rest cheaply, it is the one with the fewest bytes, and of those the latest.

    w.to(bf16)                      keeps the cast
    (codes - 8).to(bf16) * scale    keeps no more than codes - 8
    (positions * frequency).cos()   keeps the table, since a cosine is not cheap
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from crossfuse.pytorch.graphs import traced, traced_tensors
from crossfuse.pytorch.operators import (
    LIBRARY,
    PRIVATE_RESULTS,
    is_draw,
    overloads,
    packet_of,
    packets,
)
from crossfuse.pytorch.tensors import is_expanded, is_strided, storage_of
from crossfuse.pytorch.torch_internals import schema_of
from crossfuse.pytorch.translate.context import TRANSLATIONS, shares_memory

_MATH = packets(
    """exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 sinh cosh tanh erf
    erfc sigmoid gelu silu cumsum cumprod _softmax _log_softmax"""
)
_TABLE_BYTES = 32 << 20  # A table of those may outgrow its sources up to this size.
# They read a tensor's place in its storage, or the memory around it, and a kept copy has neither.
_ADDRESSING = frozenset(overloads("as_strided as_strided_scatter sym_storage_offset"))
_FIRST, _LAST = "sources", "calls"


def _is_static(x: object) -> bool:
    if not isinstance(x, torch.Tensor) or not is_strided(x) or x.is_meta:
        return False
    return all(isinstance(n, int) for n in (*x.shape, *x.stride()))


def _is_view(node: Node) -> bool:
    producer = node.args[0] if node.target is operator.getitem else node
    operands = map(storage_of, traced_tensors(*producer.all_input_nodes))
    is_shared = storage_of(node) is not None and storage_of(node) in operands
    return node.op == "call_function" and (is_shared or shares_memory(producer.target))


def _is_pure(node: Node) -> bool:
    """An op from outside ATen may read anything at all."""
    if node.target is operator.getitem:
        return True
    return (
        getattr(node.target, "namespace", None) in ("aten", "prims")
        and packet_of(node.target) not in PRIVATE_RESULTS
        and not (schema_of(node.target).is_mutable or is_draw(node))
    )


def constants(graph: Graph, sources: Collection[Node]) -> list[Node]:
    """In order, the sources and the nodes that have the same value whenever those do."""
    found: dict[Node, None] = {}
    for node in graph.nodes:
        if node.op == "call_function":
            admitted = _is_pure(node) and all(x in found for x in node.all_input_nodes)
        else:
            admitted = node in sources or node.op == "get_attr"
        metas = traced_tensors(node) if admitted else []
        if metas and all(map(_is_static, metas)) and not _is_addressed(node):
            found[node] = None
    return list(found)


def _is_addressed(node: Node) -> bool:
    return any(x.target in _ADDRESSING or (_is_view(x) and _is_addressed(x)) for x in node.users)


def _elements(x: torch.Tensor) -> int:
    """Those that it stores."""
    return math.prod(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride or not n)


def _holds_codes(x: torch.Tensor) -> bool:
    """Whether its type is one that quantized weights are stored in."""
    return bool(x.element_size() == 1 or not (x.is_floating_point() or x.dtype == torch.int64))


def _is_costly(node: Node, is_quantized: bool) -> bool:
    """Whether computing it on each call takes longer than reading it, whatever its size."""
    if node.target is operator.getitem:
        return _is_costly(node.args[0], is_quantized)
    results, operands = traced_tensors(node), traced_tensors(*node.all_input_nodes)
    if not operands or _is_view(node):
        return False
    size = max(x.numel() for x in results)
    is_reduction = size < max(map(_elements, operands))
    if is_reduction or packet_of(node.target) in LIBRARY or node.target not in TRANSLATIONS:
        return True
    is_table = 1 < size <= _TABLE_BYTES // results[0].element_size()
    is_growth = is_quantized or all(map(is_expanded, operands))
    return packet_of(node.target) in _MATH and is_table and not is_growth


def _price(x: torch.Tensor, is_quantized: bool) -> int:
    """Its bytes. A vector of floats, such as a norm's scale, is too small for its type to count."""
    is_vector = x.numel() == max(x.shape, default=1) and not is_quantized
    return _elements(x) * (1 if is_vector else int(x.element_size()))


def choose(nodes: list[Node]) -> list[Node]:
    """Those of the `constants` to keep. None of them is a view, so none holds a source's memory."""
    import networkx  # It comes with PyTorch, and takes a while to load.

    # Each node is an edge from its "in" to its "out", and has a capacity if it may be cut.
    flow, known = networkx.DiGraph(), set(nodes)
    flow.add_nodes_from([_FIRST, _LAST])
    given: set[Node] = set()  # The sources and their views, which every call has anyway.
    quantized: set[Node] = set()
    for node in nodes:
        meta, operands = traced(node), node.all_input_nodes
        is_tensor, is_view = isinstance(meta, torch.Tensor), _is_view(node)
        is_quantized = not quantized.isdisjoint(operands)
        if node.op != "call_function" or (is_view and operands[0] in given):
            given.add(node)
            # A part of a source is all that its users need to read.
            whole = traced_tensors(*operands)
            is_start = is_tensor and (not whole or _elements(meta) < sum(map(_elements, whole)))
            is_start = is_start or node.target is operator.getitem
        else:
            is_start = is_tensor and _is_costly(node, is_quantized)
        if _holds_codes(meta) if is_start else is_quantized:
            quantized.add(node)
        ends = [_FIRST] if is_start else [(x, "out") for x in operands]
        flow.add_edges_from((end, (node, "in")) for end in ends)
        flow.add_edge((node, "in"), (node, "out"))
        if is_start or (is_tensor and not is_view and meta.numel() > 1):
            flow[node, "in"][node, "out"]["capacity"] = _price(meta, node in quantized)
        if node not in given and not known.issuperset(node.users):
            flow.add_edge((node, "out"), _LAST)

    # Of the minimum cuts, this is the one that leaves the least to each call.
    _, (_, late) = networkx.minimum_cut(flow, _FIRST, _LAST)
    return [x for x in nodes if x not in given and (x, "out") in late and (x, "in") not in late]
