"""`interpolate`, on the pixels and with the weights that eager's kernels take.

Eager has several kernels for each mode and picks one by size and layout. Where they disagree with
each other, or with their backward, the op is left to eager.
"""

from __future__ import annotations

import array
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from crossfuse.pytorch.tensors import widen
from crossfuse.pytorch.torch_internals import (
    get_computation_dtype,
    suggest_memory_format,
    upsample_compute_output_size,
)
from crossfuse.pytorch.trace.decompositions import filters

aten = torch.ops.aten
Scales = Sequence[float | None]


def _has_shortcut(x: torch.Tensor, sizes: Sequence[int], scales: Scales, ratios: range) -> bool:
    """Whether a size comes out as a multiple for which some kernels ignore the scale."""
    return any(
        scale is not None and scale != ratio and guard_or_true(size == length * ratio)
        for length, size, scale in zip(x.shape[2:], sizes, scales, strict=True)
        for ratio in ratios
        if scale is not None and ratio <= scale < ratio + 1
    )


def _is_regular(x: torch.Tensor, sizes: Sequence[int]) -> bool:
    """Eager refuses an empty image."""
    return x.dim() == len(sizes) + 2 and all(guard_or_true(n > 0) for n in (*x.shape[1:], *sizes))


def _step(length: int, size: int, scale: float | None) -> float:
    return 1 / scale if scale is not None and scale > 0 else length / size


def _is_disputed(length: int, size: int, scale: float | None) -> bool:
    """Whether a centre falls so little short of the second pixel that kernels differ on it."""
    if scale is None:
        if guard_or_false(2 * size % length != 0) or guard_or_false(size % length == 0):
            return False
        scale = int(2 * size // length) / 2
    (step,) = array.array("f", [1 / scale])
    return 1 - 2**-24 < (math.floor(scale) + 0.5) * step < 1


def _along(positions: torch.Tensor, dim: int, count: int) -> torch.Tensor:
    return positions.view(-1, *[1] * (count - 1 - dim))


def _laid_out(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return result.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _nearest(offset: float, x: torch.Tensor, sizes: Sequence[int], scales: Scales) -> Any:
    supported = x.is_floating_point() or x.dtype == torch.uint8
    if not supported or not _is_regular(x, sizes) or _has_shortcut(x, sizes, scales, range(1, 3)):
        return NotImplemented
    indices = []
    for dim, (length, size, scale) in enumerate(zip(x.shape[2:], sizes, scales, strict=True)):
        # For float64, some kernels find the pixel in float32 and some do not.
        whole = any(guard_or_false(size == length * n) for n in (1, 2, 4, 8))
        if x.dtype == torch.float64 and not whole:
            return NotImplemented
        if offset and _is_disputed(length, size, scale):
            return NotImplemented
        centres = torch.arange(size, dtype=torch.float32, device=x.device) + offset
        chosen = (centres * _step(length, size, scale)).long().clamp(max=length - 1)
        indices.append(_along(chosen, dim, len(sizes)))
    wide = x.to(get_computation_dtype(x.dtype))  # So that the gradient is summed in float32.
    return _laid_out(aten._unsafe_index(wide, [None, None, *indices]), x)


def _linear(x: torch.Tensor, sizes: Sequence[int], align_corners: bool, scales: Scales) -> Any:
    if not x.is_floating_point() or not _is_regular(x, sizes):
        return NotImplemented
    if _has_shortcut(x, sizes, scales, range(1, 2)):
        return NotImplemented
    dtype, count = get_computation_dtype(x.dtype), len(sizes)
    neighbours, weights = [], []
    for dim, (length, size, scale) in enumerate(zip(x.shape[2:], sizes, scales, strict=True)):
        places = torch.arange(size, device=x.device).to(dtype)
        if align_corners:
            places = places * ((length - 1) / (size - 1) if size > 1 else 0.0)
        else:
            places = ((places + 0.5) * _step(length, size, scale) - 0.5).clamp(min=0.0)
        below = places.long().clamp(max=length - 1)
        # A neighbour of weight 0 still spreads its NaN, unless the CPU skips the dim.
        skipped = x.is_cpu and guard_or_false(size == length)
        above = below if skipped else (below + 1).clamp(max=length - 1)
        neighbours.append([_along(below, dim, count), _along(above, dim, count)])
        weights.append(_along((places - below).clamp(0.0, 1.0), dim, count))
    wide = x.to(dtype)
    terms = [aten._unsafe_index(wide, [None, None, *at]) for at in itertools.product(*neighbours)]
    for weight in reversed(weights):
        terms = [
            a * (1 - weight) + b * weight for a, b in zip(terms[::2], terms[1::2], strict=True)
        ]
    return _laid_out(terms[0], x)


def _filtered(
    resize: Callable[..., torch.Tensor],
    x: torch.Tensor,
    sizes: Sequence[int],
    align_corners: bool,
    scales: Scales,
) -> Any:
    if not x.is_floating_point() or not _is_regular(x, sizes):
        return NotImplemented
    if _has_shortcut(x, sizes, scales, range(1, 2)):
        return NotImplemented
    result = widen(x)
    passes = [*zip((2, 3), sizes, scales, strict=True)]
    # The pass along the rows picks single elements, so it goes where the rows are fewer.
    for dim, size, scale in passes if guard_or_false(sizes[0] < x.shape[2]) else passes[::-1]:
        # With antialiasing, the CPU skips a dim that keeps its size.
        if resize is filters.interpolated or not (
            x.is_cpu and guard_or_false(size == x.shape[dim])
        ):
            result = resize(result, dim, size, align_corners, scale)
    return _laid_out(result.clone(), x)


def _antialiased(kind: filters.Filter) -> Callable[..., Any]:
    return functools.partial(_filtered, functools.partial(filters.antialiased, kind))


_MODES: dict[str, Callable[..., Any]] = {
    **{f"upsample_nearest{n}d": functools.partial(_nearest, 0.0) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": functools.partial(_nearest, 0.5) for n in (1, 2, 3)},
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": functools.partial(_filtered, filters.interpolated),
    "_upsample_bilinear2d_aa": _antialiased(filters.TRIANGLE),
    "_upsample_bicubic2d_aa": _antialiased(filters.CUBIC),
    "_upsample_lanczos2d_aa": _antialiased(filters.LANCZOS),
}
_MODES = {name: resize for name, resize in _MODES.items() if hasattr(aten, name)}


def _interpolate(name: str, x: torch.Tensor, output_size: Any, *rest: Any) -> torch.Tensor:
    """The form that `interpolate` calls. Its pieces are differentiated, and so fuse both ways."""
    *settings, factors = rest
    sizes = upsample_compute_output_size(x.shape, output_size, factors)
    scales = factors or [None] * len(sizes)
    result = _MODES[name](x, sizes, *settings, scales)
    if result is NotImplemented:
        return getattr(aten, name).default(x, sizes, *settings, *scales)
    return result


def _kernel(name: str, x: torch.Tensor, sizes: Sequence[int], *rest: Any, **named: Any) -> Any:
    settings, scales = (rest[:0], rest) if "nearest" in name else (rest[:1], rest[1:])
    if named:
        return NotImplemented
    return _MODES[name](x, sizes, *settings, [*scales, None, None, None][: len(sizes)])


COMPOSITES = {getattr(aten, name).vec: functools.partial(_interpolate, name) for name in _MODES}
KERNELS = {getattr(aten, name).default: functools.partial(_kernel, name) for name in _MODES}
