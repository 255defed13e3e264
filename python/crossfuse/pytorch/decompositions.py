"""The ops that are rewritten into others while PyTorch traces, ahead of the partitioner."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import _decomp
from torch._prims_common import (
    compute_elementwise_output_strides,
    is_contiguous_or_false,
    suggest_memory_format,
)
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from crossfuse.pytorch import calls
from crossfuse.pytorch.batch_norm import with_cpu_statistics
from crossfuse.pytorch.context import overloads
from crossfuse.pytorch.ops import TRANSLATIONS
from crossfuse.pytorch.values import DTYPES, obstacle

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

# PyTorch has these beyond its core table.
_FURTHER = """
    _adaptive_avg_pool2d _batch_norm_no_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training batch_norm_backward native_group_norm
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_bicubic2d
    as_strided_copy narrow_copy permute_copy view_copy unbind_copy.int
    adaptive_max_pool2d adaptive_max_pool3d dist elu special_ndtr
    linalg_vector_norm softshrink_backward
"""
# These are exact, or much faster, only as PyTorch's own kernels.
_LEFT_WHOLE = frozenset(
    """_euclidean_dist _trilinear isin special_log_ndtr max_unpool2d max_unpool3d
    miopen_batch_norm miopen_batch_norm_backward""".split()
)
# The partitioner recomputes only ops that it knows. Given these in pieces, it can save a row's
# statistics in place of a whole result.
_FOR_TRAINING = "_log_softmax native_layer_norm detach transpose.int"
# Eager lays these out as any other elementwise result, but PyTorch traces them with other strides.
_MISTRACED = "copysign.Tensor floor_divide xlogy.Tensor special_xlog1py"
_BATCH_NORMS = """native_batch_norm _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_functional _batch_norm_with_update_functional"""
_tracing_plainly = contextvars.ContextVar("tracing_plainly", default=False)


def _plainly(op: Any, *operands: Any) -> Any:
    """Traces the op that is being decomposed."""
    token = _tracing_plainly.set(True)
    try:
        return op(*operands)
    finally:
        _tracing_plainly.reset(token)


def _with_eager_strides(op: Any, decompose: Callable[..., Any] | None) -> Callable[..., Any]:
    def restrided(*operands: Any) -> Any:
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        if _tracing_plainly.get() or all(map(is_contiguous_or_false, tensors)):
            return decompose(*operands) if decompose else NotImplemented
        result = _plainly(op, *operands)
        strides = compute_elementwise_output_strides(*(x.expand(result.shape) for x in tensors))
        return aten.copy.default(result.new_empty_strided(result.shape, strides), result)

    return restrided


def _nll_loss_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: torch.Tensor,
) -> Any:
    """Compares positions where PyTorch's own scatters into zeros, so that it fuses."""
    if x.dim() < 2:
        return NotImplemented
    if reduction == 1:
        grad = grad / total_weight
    counted = target != ignored
    if weight is not None:
        grad = grad * weight[torch.where(counted, target, 0)]
    classes = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.dim() - 2))
    chosen = classes == torch.where(counted, target, -1).unsqueeze(1)
    return torch.where(chosen, (-grad).expand(target.shape).unsqueeze(1), 0.0).contiguous()


def _mse_loss(x: torch.Tensor, target: torch.Tensor, reduction: int = 1) -> torch.Tensor:
    """Rounds the difference before squaring it, as eager does."""
    difference = x - target
    squares = difference * difference
    return squares.mean() if reduction == 1 else squares.sum() if reduction == 2 else squares


def _power_of_number(base: float, exponents: torch.Tensor) -> Any:
    """Unlike other elementwise ops, eager's gives a contiguous result."""
    return NotImplemented if is_contiguous_or_false(exponents) else base ** exponents.contiguous()


def _bernoulli(x: torch.Tensor, chance: Any = None, *, generator: Any = None) -> Any:
    if generator is not None:
        return NotImplemented
    draws = torch.rand_like(x, dtype=torch.float32)
    return (draws < (x if chance is None else chance)).to(x.dtype)


def _dropout(x: torch.Tensor, chance: float, train: bool | None) -> tuple[torch.Tensor, ...]:
    """In pieces, so that a backward which has the mask can compute the result again."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand_like(x, dtype=torch.float32) < 1 - chance
    # A product, where a selection would hide a dropped NaN that eager shows.
    return x * kept * (1 / (1 - chance) if chance != 1 else 0.0), kept


def _max_pool_backward(grad: torch.Tensor, x: torch.Tensor, *settings: Any) -> Any:
    """Needs a byte for each window, where PyTorch's keeps the input and an int64."""
    size, step, padding, dilation = ([*n, *n][:2] for n in settings[:4])
    step, positions, width = step or size, settings[-1], x.shape[-1]
    if _tracing_plainly.get() or size[0] * size[1] > 256:
        return NotImplemented
    # A plane's positions fit in 32 bits, in which division is much cheaper.
    small = statically_known_true(x.shape[-2] * width < 2**31)
    whole = torch.int32 if small else torch.int64
    top, left = (
        torch.arange(positions.shape[d], dtype=whole, device=x.device) * step[d] - padding[d]
        for d in (-2, -1)
    )
    top = top.unsqueeze(1)

    def quotient(a: torch.Tensor, b: Any) -> torch.Tensor:
        return a if statically_known_true(b == 1) else torch.div(a, b, rounding_mode="trunc")

    row = quotient(positions.to(whole), width)
    column = positions.to(whole) - row * width
    place = quotient(row - top, dilation[0]) * size[1] + quotient(column - left, dilation[1])
    place = place.to(torch.uint8).to(whole)  # The narrow one is what the partitioner saves.
    down = quotient(place, size[1])
    positions = (top + down * dilation[0]) * width + left + (place - down * size[1]) * dilation[1]
    layout = suggest_memory_format(x)
    like = torch.empty(x.shape, dtype=x.dtype, device=x.device, memory_format=layout)
    op = aten.max_pool2d_with_indices_backward.default
    return _plainly(op, grad, like, *settings[:-1], positions.long())


def _for_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` on the i-th item of each list. Other arguments are the same for every item."""

    def decompose(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
        return [function(*row, **kwargs) for row in zip(*columns, strict=True)]

    return decompose


def _foreach_table() -> Table:
    same = """abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor
        frac lerp lgamma log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin
        sinh sqrt sub tan tanh trunc max""".split()
    functions: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in same}
    functions |= {
        "maximum": torch.clamp_min,
        "minimum": torch.clamp_max,
        "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
        "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
        "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
        "copy": aten.copy.default,
        "zero": torch.zeros_like,
    }
    table: Table = {}
    for name, function in functions.items():
        forms = ["default", "List", "Scalar", "ScalarList", "ScalarAndTensor"]
        # The tensor of addcmul's and addcdiv's Tensor form holds a factor for each item.
        forms += [] if name.startswith("addc") else ["Tensor"]
        names = " ".join(f"_foreach_{name}.{form}" for form in forms)
        table |= dict.fromkeys(overloads(names), _for_each(function))
    return table


def _where_translatable(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps an op whole if its pieces would run in PyTorch anyway."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            foreign_type = isinstance(leaf, torch.dtype) and leaf not in DTYPES
            if foreign_type or (isinstance(leaf, torch.Tensor) and obstacle(leaf)):
                return NotImplemented
        return decompose(*args, **kwargs)

    return guarded


@functools.cache
def decompositions(training: bool) -> Table:
    # The public table adds entries for composite ops, which AOTAutograd has expanded already.
    core = getattr(_decomp, "_core_aten_decompositions_post_autograd", None)
    table: Table = dict((core or _decomp.core_aten_decompositions)().items())
    table |= _decomp.get_decompositions(overloads(_FURTHER))
    table = {
        op: decompose
        for op, decompose in table.items()
        if op not in TRANSLATIONS
        and not calls.is_library(op)
        and op.overloadpacket.__name__ not in _LEFT_WHOLE
    }
    if training:
        table |= _decomp.get_decompositions(overloads(_FOR_TRAINING))
        table[aten.max_pool2d_with_indices_backward.default] = _max_pool_backward
    table |= dict.fromkeys(overloads("bernoulli bernoulli.p bernoulli.Tensor"), _bernoulli)
    table[aten.native_dropout.default] = _dropout
    table |= dict.fromkeys(overloads("nll_loss_backward nll_loss2d_backward"), _nll_loss_backward)
    table |= {aten.mse_loss.default: _mse_loss, **_foreach_table()}
    table |= {op: _with_eager_strides(op, table.get(op)) for op in overloads(_MISTRACED)}
    table |= {op: with_cpu_statistics(table[op]) for op in overloads(_BATCH_NORMS) if op in table}
    table[aten.pow.Scalar] = _power_of_number
    return {op: _where_translatable(decompose) for op, decompose in table.items()}
