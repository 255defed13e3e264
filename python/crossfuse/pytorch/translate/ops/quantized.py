"""Products with packed integer weights, as contractions whose weight is an expression."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from crossfuse._native import DType, Expr, Graph, Value
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.tensors import is_row_major
from crossfuse.pytorch.torch_internals import disable_current_modes
from crossfuse.pytorch.translate.context import Context, Size, translates
from crossfuse.pytorch.translate.values import Tensor


def _check_operands(x: Tensor, weight: Tensor, scales: Tensor) -> None:
    """Eager refuses most others, or reads them as if they were row-major."""
    if scales.dtype != x.dtype or not all(is_row_major(t.meta) for t in (x, weight, scales)):
        raise Untranslatable("an operand is strided, or the scales have a type of their own")


@translates("_weight_int8pack_mm")
def int8_linear(cx: Context, x: Tensor, weight: Tensor, scales: Tensor) -> Value:
    """Every float type holds an int8 exactly. The scale applies before the one rounding."""
    _check_operands(x, weight, scales)
    if cx.g.shape(scales.value) != cx.shape[1:]:
        raise Untranslatable("it has no scale for each column")
    sums = cx.g.contract(x.value, cx.cast(weight, x.dtype), DType.f32, ([1], [1]))
    return cx.g.apply("mul", sums, cx.operand(scales, DType.f32))


@dataclass(frozen=True)
class _Int4Layout:
    """The weight's columns lie in blocks, each of which is [k, width / 2] bytes."""

    width: int
    # A byte holds the columns j and j + width / 2 of its block, and not 2j and 2j + 1.
    pairs_halves: bool

    def blocks(self, columns: int) -> list[tuple[int, int, _Int4Layout]]:
        """Runs of equal blocks, as (first column, count, layout). A narrow one may end them."""
        count, rest = divmod(columns, self.width)
        runs = [(0, count, self), (columns - rest, int(rest > 0), _Int4Layout(rest, False))]
        return [run for run in runs if run[1]]

    def pack(self, codes: torch.Tensor) -> torch.Tensor:
        parts = []
        for first, count, block in self.blocks(len(codes)):
            run = codes[first : first + count * block.width].unflatten(0, (count, -1)).mT
            low, high = run.chunk(2, -1) if block.pairs_halves else (run[..., ::2], run[..., 1::2])
            parts.append((low + 16 * high).flatten())
        return torch.cat(parts).to(torch.uint8)


@functools.cache
def _int4_layout() -> _Int4Layout | None:
    """ATen's, which follows the vector width of the kernels that it has chosen for this machine."""
    known = [_Int4Layout(width, halves) for width in (64, 32, 16) for halves in (True, False)]
    with disable_current_modes():
        draws = torch.Generator().manual_seed(0)
        codes = torch.randint(16, (176, 32), generator=draws, dtype=torch.int32, device="cpu")
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1).flatten()
        return next((x for x in known if torch.equal(x.pack(codes), packed)), None)


def _int4_blocks(
    g: Graph, x: Value, data: Value, parameters: Value, count: int, block: _Int4Layout
) -> Value:
    """x is [m, groups, group], data is flat, and parameters are [groups, columns, 2]."""
    m, groups, group = g.shape(x)
    half = block.width // 2
    columns, nibble, byte = ([2, half], 3, 4) if block.pairs_halves else ([half, 2], 4, 3)
    shape: list[Expr | int] = [count, groups, group, *columns]
    data = g.broadcast(g.reshape(data, [count, groups, group, half]), shape, [0, 1, 2, byte])
    shift = g.cast(g.apply("mul", g.iota(shape, nibble), 4), DType.u8)
    codes = g.cast(g.apply("and", g.apply("shr", data, shift), 15), DType.f32)

    def parameter(which: int) -> Value:
        by_group = g.reshape(g.narrow(parameters, 2, which, 1, 1), [groups, count, *columns])
        return g.broadcast(g.widen(g.permute(by_group, [1, 0, 2, 3])), shape, [0, 1, 3, 4])

    weight = g.apply("fma", g.apply("sub", codes, 8), parameter(0), parameter(1))
    return g.reshape(g.contract(x, weight, DType.f32, ([1, 2], [1, 2])), [m, count * block.width])


@translates("_weight_int4pack_mm_for_cpu")
def int4_linear(cx: Context, x: Tensor, packed: Tensor, group: Size, parameters: Tensor) -> Value:
    """The weight is (code - 8) * scale + zero, which stays in f32 whatever the type of x."""
    g, layout, group_size = cx.g, _int4_layout(), cx.constant(group)
    if layout is None:
        raise Untranslatable("this PyTorch packs int4 weights in an unknown layout")
    (m, k), n = g.shape(x.value), cx.shape[1].constant
    _check_operands(x, packed, parameters)
    if n is None or k.constant is None:
        raise Untranslatable("the weight's sizes change between calls")
    if n == 0 or n % 16 or group_size not in (32, 64, 128, 256) or k.constant % group_size:
        raise Untranslatable("eager's kernel does not take these sizes")
    rows = g.reshape(g.widen(x.value), [m, k // group_size, group_size])
    data, parts = g.reshape(packed.value, [n * k // 2]), []
    for first, count, block in layout.blocks(n):
        width = count * block.width
        own_data = g.narrow(data, 0, first * k // 2, width * k // 2, 1)
        own_parameters = g.narrow(parameters.value, 1, first, width, 1)
        parts.append(_int4_blocks(g, rows, own_data, own_parameters, count, block))
    return g.cat(parts, 1) if len(parts) > 1 else parts[0]
