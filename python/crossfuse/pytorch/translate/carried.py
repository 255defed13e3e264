"""Ops on the types that a graph lacks, whose tensors are carried by others of the same memory.

A complex tensor is carried by floats with a last dim of 2, and a float8 tensor by its codes. An op
that only moves elements is the ordinary translation, applied to each part.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from crossfuse._calls import Call
from crossfuse._native import DType, Value
from crossfuse.pytorch.graphs import Untranslatable, traced, traced_tensors
from crossfuse.pytorch.operators import overloads
from crossfuse.pytorch.tensors import CARRIERS, DTYPES, carrier_like, is_expanded, to_carrier
from crossfuse.pytorch.translate.context import TRANSLATIONS, Context
from crossfuse.pytorch.translate.graph_builder import GraphBuilder
from crossfuse.pytorch.translate.ops import float8
from crossfuse.pytorch.translate.ops.complex import ARITHMETIC
from crossfuse.pytorch.translate.ops.views import memory_shows
from crossfuse.pytorch.translate.values import Carried, Opaque, Tensor, carrier_of

aten = torch.ops.aten


def _by_op(table: dict[str, tuple[int, ...]]) -> dict[Any, tuple[int, ...]]:
    return {op: places for names, places in table.items() for op in overloads(names)}


# For each op, the places of the arguments whose elements end up in its result.
_MOVES = {op: (0,) for op, translation in TRANSLATIONS.items() if translation.view} | _by_op(
    {
        """cat flip roll repeat tril triu embedding index_select gather index.Tensor
        _unsafe_index.Tensor""": (0,),
        "slice_scatter select_scatter diagonal_scatter": (0, 1),
        "masked_fill.Scalar masked_fill.Tensor constant_pad_nd index_put _unsafe_index_put": (0, 2),
        "index_copy index_fill.int_Scalar index_fill.int_Tensor scatter.src scatter.value": (0, 3),
        "where.self": (1, 2),
        "copy full full_like fill.Scalar fill.Tensor": (1,),
        "new_full": (2,),
        "scalar_tensor": (0,),
        """zeros zeros_like new_zeros zero empty.memory_format empty_like empty_strided
        empty_permuted new_empty new_empty_strided""": (),
    }
)
# These add, which complex numbers do part by part.
_SUMS = _by_op({"sum sum.dim_IntList mean mean.dim cumsum": (0,), "scatter_add": (0, 3)})
_CASTS = frozenset(overloads("_to_copy prims.convert_element_type clone lift_fresh_copy"))
_ONES = frozenset(overloads("ones ones_like new_ones"))
_RETYPING_VIEWS = frozenset(overloads("view_as_real view_as_complex view.dtype"))
OPS = frozenset([*_MOVES, *_SUMS, *_CASTS, *_ONES, *_RETYPING_VIEWS, *ARITHMETIC])


def is_involved(node: Node) -> bool:
    for x in (node, *node.all_input_nodes):
        values = traced(x) if isinstance(traced(x), list | tuple) else [traced(x)]
        if any(getattr(value, "dtype", None) in CARRIERS for value in values):
            return True
    return False


def is_view(node: Node) -> bool:
    """Such as a transpose ahead of a scaled matmul. It computes nothing, so it is no fallback."""
    return getattr(node.target, "is_view", False) and is_involved(node)


def _part_like(meta: torch.Tensor) -> torch.Tensor:
    carrier = carrier_like(meta)
    return carrier.select(-1, 0) if meta.is_complex() else carrier


def unpack(builder: GraphBuilder, meta: torch.Tensor, carrier: Tensor, is_held: bool) -> Carried:
    g, values = builder.graph, [carrier.value]
    if meta.is_complex():
        shape = g.shape(carrier.value)[:-1]
        values = [g.reshape(g.narrow(carrier.value, len(shape), i, 1, 1), shape) for i in (0, 1)]
    return Carried(meta, carrier, [Tensor(x, _part_like(meta)) for x in values], is_held)


def _pack(cx: Context, meta: torch.Tensor, values: Sequence[Value]) -> Tensor | Carried:
    g, like = cx.g, _part_like(meta)
    parts = [Tensor(cx.builder.fit(value, like), like) for value in values]
    if meta.dtype not in CARRIERS:
        return parts[0]
    whole = parts[0].value
    if meta.is_complex():
        whole = g.cat([g.reshape(x.value, [*g.shape(x.value), 1]) for x in parts], meta.dim())
    return Carried(meta, Tensor(whole, carrier_like(meta)), parts)


def operand(builder: GraphBuilder, node: Node) -> Any:
    """The node's value. If that is a call's result, a further call views it as its carrier."""
    value, meta = builder.python.values[node], traced(node)
    if not isinstance(value, Opaque | Call):
        return value
    if isinstance(value, Call) or not value.can_be_carried:
        raise Untranslatable(getattr(value, "reason", "an operand is a Python object"))
    like = carrier_like(meta)
    if reason := builder.obstacle(like):
        raise Untranslatable(reason)
    call = builder.python.call(to_carrier, (node,))
    buffer = call.result(builder.graph, 0, DTYPES[like.dtype], *builder.sizes.layout(like))
    builder.python.values[node] = unpack(builder, meta, Tensor(buffer, like, buffer=buffer), True)
    return builder.python.values[node]


def _converted(cx: Context, x: Any, dtype: torch.dtype) -> list[Any]:
    """The parts that x has in that type. Each is an operand of the ordinary translations."""
    g = cx.g
    if isinstance(x, list | tuple):
        return [*map(list, zip(*(_converted(cx, item, dtype) for item in x), strict=True))]
    if isinstance(x, Carried):
        if x.meta.dtype == dtype or (x.meta.is_complex() and dtype.is_complex):
            return list(x.parts)
        if not x.meta.is_complex():
            x = Tensor(
                float8.decode(g, x.carrier.value, x.meta.dtype), _like(x.meta, torch.float32)
            )
        elif dtype == torch.bool:
            either = g.apply("or", *(cx.cast(part, DType.bool) for part in x.parts))
            x = Tensor(either, _like(x.meta, dtype))
        else:
            x = x.parts[0]
    if dtype.is_complex and isinstance(x, Tensor):
        return [x, Tensor(g.full(g.shape(x.value), 0, x.dtype), x.meta)]
    if dtype.is_complex:
        return [x.real, x.imag] if isinstance(x, complex) else [x, 0.0]
    if dtype not in CARRIERS:
        return [x]
    codes = float8.encode(g, cx.cast(x, DType.f32), dtype)
    like = x.meta if isinstance(x, Tensor) else cx.results[0].new_empty(())
    return [Tensor(codes, _like(like, torch.uint8))]


def _like(meta: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return meta.new_empty(meta.shape, dtype=dtype)


def _moved(cx: Context, dtype: torch.dtype, args: Any, kwargs: Any) -> list[Any]:
    """What the ordinary translation returns, for each part."""
    op = cx.node.target
    adds = op in _SUMS or (op in overloads("index_put _unsafe_index_put") and any(args[3:]))
    if dtype not in CARRIERS and op is not aten.copy.default:
        raise Untranslatable("it converts its operand")
    if adds and not dtype.is_complex:
        raise Untranslatable(f"Crossfuse does not add {dtype}")
    places = _MOVES[op] if op in _MOVES else _SUMS[op]
    parts = {i: _converted(cx, args[i], dtype) for i in places if i < len(args)}
    return [
        TRANSLATIONS[op].function(
            cx, *(parts[i][k] if i in parts else x for i, x in enumerate(args)), **kwargs
        )
        for k in range(1 + dtype.is_complex)
    ]


def _retyped(cx: Context, source: Tensor, meta: torch.Tensor) -> Tensor | Carried:
    like = carrier_like(meta)
    if like.dtype == source.meta.dtype:
        result = _viewing(cx, Tensor(cx.builder.fit(source.value, like), like), source)
    elif like.element_size() == source.meta.element_size() and not memory_shows(cx.node):
        result = Tensor(cx.builder.fit(cx.g.bitcast(source.value, DTYPES[like.dtype]), like), like)
    else:
        raise Untranslatable("memory is shared between two types")
    return unpack(cx.builder, meta, result, False) if meta.dtype in CARRIERS else result


def _viewing(cx: Context, view: Tensor, source: Tensor) -> Tensor:
    view.base, view.awaits_update = source.root, source.awaits_update
    cx.builder.buffers.offset_in_root(view)
    return view


def converted(cx: Context, source: Any, meta: torch.Tensor) -> Tensor | Carried:
    """`source` in the type and the shape of `meta`."""
    like = _part_like(meta)
    parts = _converted(cx, source, meta.dtype)
    return _pack(cx, meta, [cx.operand(x, DTYPES[like.dtype], like.shape) for x in parts])


def translate(builder: GraphBuilder, node: Node) -> Any:
    op, whole = node.target, Context(builder, node)
    if op not in OPS:
        dtype = next(
            x.dtype for x in traced_tensors(node, *node.all_input_nodes) if x.dtype in CARRIERS
        )
        raise Untranslatable(f"it has no translation for {dtype}")
    metas, shares = whole.results, getattr(op, "is_view", False)
    for meta in metas:
        if reason := builder.obstacle(carrier_like(meta)):
            raise Untranslatable(reason)
        if not shares and is_expanded(meta):
            raise Untranslatable("elements of its result share memory")
    if node.kwargs.get("pin_memory"):
        raise Untranslatable("the result is pinned")
    # A graph conjugates at once, and so has no memory that such a view could share.
    if (
        shares
        and any(x.is_conj() for x in traced_tensors(node, node.args[0]))
        and memory_shows(node)
    ):
        raise Untranslatable("the tensor is lazily conjugated")
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: operand(builder, x))
    cx, dtype = copy.copy(whole), metas[0].dtype
    cx.results = [_part_like(meta) for meta in metas]

    if op in _RETYPING_VIEWS:
        return _retyped(cx, carrier_of(args[0]), metas[0])
    if op in _CASTS or op in _ONES:
        return converted(cx, 1 if op in _ONES else args[0], metas[0])
    if op in ARITHMETIC:
        if dtype in CARRIERS and not dtype.is_complex:
            raise Untranslatable(f"Crossfuse does not compute in {dtype}")
        value = ARITHMETIC[op](cx, *args, **kwargs)
        return _pack(cx, metas[0], value if isinstance(value, tuple) else [value])
    parts = _moved(cx, dtype, args, kwargs)
    shares = TRANSLATIONS[op].view and not isinstance(parts[0], Tensor)
    parts = map_aggregate(parts, lambda x: x.value if isinstance(x, Tensor) else x)
    several = isinstance(traced(node), list | tuple)
    columns = zip(*parts, strict=True) if several else [parts]
    results = [_pack(cx, meta, values) for meta, values in zip(metas, columns, strict=True)]
    for result in results if shares else ():
        _viewing(cx, carrier_of(result), args[0].carrier)
    return results if several else results[0]
