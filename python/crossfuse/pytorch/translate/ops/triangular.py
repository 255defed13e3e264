"""Small triangular systems, such as those of the chunks of a linear attention.

They are solved by substitution in blocks, as the library does, and the other triangle is not read.
"""

from __future__ import annotations

from crossfuse._native import Graph, Value
from crossfuse.pytorch.graphs import BetterInLibrary, Untranslatable
from crossfuse.pytorch.tensors import NARROW_FLOATS
from crossfuse.pytorch.translate.context import Context, translates
from crossfuse.pytorch.translate.values import Tensor

_LARGEST = 128  # The number of kernels grows with the order.
_BLOCK = 8  # The rows that one kernel substitutes.


@translates("linalg_solve_triangular")
def solve(
    cx: Context,
    matrix: Tensor,
    sides: Tensor,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Value:
    g, batch, rank = cx.g, cx.shape[:-2], len(cx.shape)
    order = g.shape(matrix.value)[-1].constant
    if not order or order > _LARGEST or cx.dtype in NARROW_FLOATS:
        raise Untranslatable(f"it is no system of f32 or f64 with a fixed order up to {_LARGEST}")
    if not (sides.meta.is_cpu or cx.builder.exported) and order > _BLOCK:
        raise BetterInLibrary("it would take many launches")

    def oriented(x: Value) -> Value:
        return x if left else g.permute(x, [*range(rank - 2), rank - 1, rank - 2])

    a = oriented(g.broadcast_to(matrix.value, [*batch, order, order]))
    b = oriented(g.broadcast_to(sides.value, cx.shape))
    if upper != left:
        return oriented(_forward(g, a, b, order, unitriangular))
    a, b = g.flip(a, [rank - 2, rank - 1]), g.flip(b, [rank - 2])
    return oriented(g.flip(_forward(g, a, b, order, unitriangular), [rank - 2]))


def _forward(g: Graph, a: Value, b: Value, order: int, is_unit: bool) -> Value:
    """For a lower triangle on the left."""
    down = len(g.shape(a)) - 2

    def part(x: Value, *spans: range) -> Value:
        for dim, span in enumerate(spans, down):
            x = g.narrow(x, dim, span.start, len(span), 1)
        return x

    if order > _BLOCK:
        half = -(-order // (2 * _BLOCK)) * _BLOCK
        early, late, batch = range(half), range(half, order), list(range(down))
        top = _forward(g, part(a, early, early), part(b, early), half, is_unit)
        summed = [down + 1], [down]
        known = g.contract(part(a, late, early), top, g.dtype(a), summed, (batch, batch))
        rest = g.apply("sub", part(b, late), known)
        return g.cat([top, _forward(g, part(a, late, late), rest, order - half, is_unit)], down)

    def entry(i: int, j: int) -> Value:
        return g.broadcast_to(part(a, range(i, i + 1), range(j, j + 1)), g.shape(part(b, range(1))))

    rows: list[Value] = []
    for i in range(order):
        row = part(b, range(i, i + 1))
        for j, solved in enumerate(rows):
            row = g.apply("sub", row, g.apply("mul", entry(i, j), solved))
        rows.append(row if is_unit else g.apply("div", row, entry(i, i)))
    return g.cat(rows, down)
