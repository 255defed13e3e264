"""Scatters that combine their updates in float32 and round once.

In 16 bits a sum stalls: 256 + 1 is 256 in bfloat16, however many ones are still to come.
"""

from __future__ import annotations

import math

import torch

from crossfuse._native import DType, Expr, Graph, Reduction, Value
from crossfuse.pytorch.tensors import NARROW_FLOATS, hint
from crossfuse.pytorch.translate.context import Context

# A target with more than this many elements for each update is not worth widening whole.
_SPARSE_RATIO = 4
# Nor is one of this size worth copying, to round its sums once instead of twice.
_LARGE_TARGET = 1 << 20


def scatter(
    cx: Context,
    target: Value,
    updates: Value,
    positions: list[Value],
    dims: list[int],
    combiner: Reduction | None,
    update_count: int,
) -> Value:
    """Graph.scatter, where `updates` had `update_count` elements in the traced call."""
    g, dtype = cx.g, cx.g.dtype(target)
    collides = any(size != 1 for size in g.shape(positions[0]))
    if (
        dtype not in NARROW_FLOATS
        or combiner not in (Reduction.sum, Reduction.prod)
        or not collides
    ):
        return g.scatter(target, updates, positions, dims, combiner)
    target_count = math.prod(hint(size) or 1 for size in cx.results[0].shape)
    if target_count <= _SPARSE_RATIO * update_count:
        wide = g.scatter(g.widen(target), g.widen(updates), positions, dims, combiner)
        return g.cast(wide, dtype)

    count = math.prod(g.shape(positions[0]), start=Expr(1))
    shape = [count, *g.shape(updates)[len(g.shape(positions[0])) :]]
    positions, updates = [g.reshape(x, [count]) for x in positions], g.reshape(updates, shape)
    owners = _owners(g, [g.shape(target)[dim] for dim in dims], positions)
    if _is_written_back(cx.node) and target_count >= _LARGE_TARGET:
        # Reading the target would keep it from being updated in place.
        start = g.full(shape, -0.0 if combiner == Reduction.sum else 1.0, DType.f32)
        totals = g.scatter(start, g.widen(updates), [owners], [0], combiner)
        return g.scatter(target, g.cast(totals, dtype), positions, dims, combiner)
    start = g.widen(g.gather(target, positions, dims))
    totals = g.scatter(start, g.widen(updates), [owners], [0], combiner)
    return g.scatter(target, g.cast(g.gather(totals, [owners], [0]), dtype), positions, dims, None)


def _is_written_back(node: torch.fx.Node) -> bool:
    """Whether the result replaces the elements of the input that is the first argument."""
    return any(
        user.target is torch.ops.aten.copy_.default and user.args[0] is node.args[0]
        for user in node.users
    )


def _owners(g: Graph, sizes: list[Expr], positions: list[Value]) -> Value:
    """For each update, the number of one of those that go to the same place."""
    dims, numbers = list(range(len(sizes))), g.iota(g.shape(positions[0]), 0)
    by_place = g.scatter(g.full(sizes, 0, DType.i64), numbers, positions, dims, None)
    return g.gather(by_place, positions, dims)
