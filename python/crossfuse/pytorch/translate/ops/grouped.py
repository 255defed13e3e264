"""The product of a mixture of experts: consecutive groups of rows, each with a weight of its own.

Each group is padded to whole blocks of rows, and each block is multiplied by the weight that it
gathers. So there is one product whatever the groups' sizes, and it reads no weight without rows.
"""

from __future__ import annotations

from typing import Any

from crossfuse._native import DType, Expr, Graph, Reduction, Value
from crossfuse.pytorch.graphs import BetterInLibrary, Untranslatable
from crossfuse.pytorch.tensors import hint, widened
from crossfuse.pytorch.translate.context import BY_NAME, Context, Translation, translates
from crossfuse.pytorch.translate.values import Tensor

_LARGEST_BLOCK = 64
_TYPICAL_BLOCK = 8  # For a saved model whose number of rows varies.


def _block_rows(rows: int, groups: int) -> int:
    """A larger block shares more of each read of a weight, and wastes more work on padding."""
    typical = rows // groups
    return 1 if typical < 2 else min(1 << typical.bit_length() - 1, _LARGEST_BLOCK)


def _group_of(g: Graph, position: Value, ends: Value, last: Value) -> Value:
    """How many groups end at or before each position, but no more than `last`."""
    shape = [*g.shape(position), *g.shape(ends)]
    ended = g.apply("le", g.broadcast_to(ends, shape), g.broadcast(position, shape, [0]))
    return g.apply("min", g.reduce(Reduction.sum, g.cast(ended, DType.i64), [1]), last)


@translates("_grouped_mm")
def grouped_product(
    cx: Context, x: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Any = None, *_: Any
) -> Value:
    """`offs` has the end of each group. Rows after the last give zeros."""
    if offs is None or bias is not None or (x.rank, weights.rank) != (2, 3):
        raise Untranslatable("it is no product of rows with a stack of matrices")
    g, rows, (groups, columns) = cx.g, cx.g.shape(x.value)[0], cx.g.shape(weights.value)[::2]
    if not groups.constant or x.dtype != weights.dtype:
        raise Untranslatable("the number of groups varies, or the operands' types differ")
    block = _block_rows(hint(x.meta.shape[0]) or 0, groups.constant)
    if not x.meta.is_cpu and block > 1:
        raise BetterInLibrary("it has many rows")
    if cx.builder.exported and rows.constant is None:
        block = min(block, _TYPICAL_BLOCK)

    def before(running: Value) -> Value:
        return g.pad(running, g.full([], 0, DType.i64), [1], [-1])

    def of(table: Value, group: Value) -> Value:
        return g.gather(table, [group], [0])

    ends = g.apply("min", cx.cast(offs, DType.i64), g.size(rows))
    lengths = g.apply("sub", ends, before(ends))
    cx.builder.checks.require(cx.node, g.apply("le", 0, lengths), "the offsets must not descend")
    is_used = g.apply("lt", 0, lengths)
    last = g.reduce(Reduction.max, g.apply("select", is_used, g.iota([groups], 0), 0), [0])
    row = g.iota([rows], 0)
    group_of_row = _group_of(g, row, ends, last)
    if block == 1:
        paired = [0], [0]
        result = g.contract(
            x.value, of(weights.value, group_of_row), widened(cx.dtype), ([1], [1]), paired
        )
    else:
        count = (rows + groups.min(rows) * (block - 1)) // block
        padded = g.apply("mul", g.apply("div", g.apply("add", lengths, block - 1), block), block)
        padded_ends = g.scan(Reduction.sum, padded, 0)
        shift = g.apply("sub", before(padded_ends), before(ends))
        group = _group_of(g, g.apply("mul", g.iota([count], 0), block), padded_ends, last)
        shape = [count, Expr(block)]
        place = g.reshape(g.iota([count * block], 0), shape)
        source = _within(g, g.apply("sub", place, g.broadcast(of(shift, group), shape, [0])), rows)
        operands = of(x.value, source), of(weights.value, group)
        blocks = g.contract(*operands, widened(cx.dtype), ([2], [1]), ([0], [0]))
        target = _within(g, g.apply("add", row, of(shift, group_of_row)), count * block)
        result = of(g.reshape(g.cast(blocks, cx.dtype), [count * block, columns]), target)
    is_covered = g.apply("lt", row, of(ends, g.full([], groups.constant - 1, DType.i64)))
    return g.apply("select", g.broadcast(is_covered, cx.shape, [0]), result, 0)


def _within(g: Graph, position: Value, size: Expr) -> Value:
    return g.apply("max", g.apply("min", position, g.size(size - 1)), 0)


# What Hugging Face's models call in its place, where PyTorch cannot trace that for their type.
BY_NAME["transformers.grouped_mm_fallback.default"] = Translation(grouped_product, view=False)
