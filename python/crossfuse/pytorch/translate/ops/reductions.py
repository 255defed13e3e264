"""Reductions, scans and the normalizations that are made of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from crossfuse._native import DType, Reduction, Value
from crossfuse.pytorch.operators import packet_of
from crossfuse.pytorch.tensors import widened
from crossfuse.pytorch.torch_internals import original_op
from crossfuse.pytorch.translate.context import Context, Scalar, Size, translates
from crossfuse.pytorch.translate.values import Tensor

DimList = Sequence[Size] | Size | None


def _dims(cx: Context, x: Tensor, dims: DimList) -> list[int]:
    """Both None and an empty list mean every dim."""
    listed = dims if isinstance(dims, Sequence) else [] if dims is None else [dims]
    if not listed or x.rank == 0:
        return list(range(x.rank))
    return sorted({cx.dim(x, dim) for dim in listed})


def _accumulation(reduction: Reduction, on_bools: str) -> Callable[..., Value]:
    def reduce(cx: Context, x: Tensor, dims: DimList = None, *_: Any, **__: Any) -> Value:
        value, axes = cx.cast(x, cx.dtype), _dims(cx, x, dims)
        if cx.dtype == DType.bool:
            return cx.g.any(value, axes) if on_bools == "any" else cx.g.all(value, axes)
        return cx.g.reduce(reduction, value, axes)

    return reduce


translates("sum sum.dim_IntList prims.sum")(_accumulation(Reduction.sum, "any"))
translates("prod prod.dim_int")(_accumulation(Reduction.prod, "all"))


def _extreme(reduction: Reduction) -> Callable[..., Value]:
    return lambda cx, x, dims=None, *_: cx.g.reduce(reduction, x.value, _dims(cx, x, dims))


def _extreme_and_position(*reductions: Reduction) -> Callable[..., list[Value]]:
    return lambda cx, *args: [_extreme(reduction)(cx, *args) for reduction in reductions]


translates("amax max")(_extreme(Reduction.max))
translates("amin min")(_extreme(Reduction.min))
translates("argmax")(_extreme(Reduction.argmax))
translates("argmin")(_extreme(Reduction.argmin))
translates("max.dim")(_extreme_and_position(Reduction.max, Reduction.argmax))
translates("min.dim")(_extreme_and_position(Reduction.min, Reduction.argmin))


def _logical_dims(cx: Context, x: Tensor, dims: DimList) -> list[int]:
    """For any and all, an empty list means no dim."""
    return [] if isinstance(dims, Sequence) and not dims else _dims(cx, x, dims)


@translates("any any.dim any.dims")
def any_of(cx: Context, x: Tensor, dims: DimList = None, keepdim: bool = False) -> Value:
    return cx.g.any(x.value, _logical_dims(cx, x, dims))


@translates("all all.dim all.dims")
def all_of(cx: Context, x: Tensor, dims: DimList = None, keepdim: bool = False) -> Value:
    return cx.g.all(x.value, _logical_dims(cx, x, dims))


@translates("mean mean.dim")
def mean(cx: Context, x: Tensor, dims: DimList = None, *_: Any, **__: Any) -> Value:
    # The CPU converts straight to the type that it sums in.
    value = cx.cast(x, widened(cx.dtype) if cx.cpu_rounding else cx.dtype)
    return cx.g.mean(value, _dims(cx, x, dims))


@translates("var_mean.correction")
def var_mean(
    cx: Context, x: Tensor, dims: DimList = None, *, correction: Scalar | None = None, **_: Any
) -> tuple[Value, Value]:
    # The CPU sums the squares in float64, where they do not overflow. Its norms, which are the
    # only ops that are decomposed into this one, do not.
    in_norm = packet_of(original_op(cx.node)) not in (None, packet_of(cx.node.target))
    doubled = cx.cpu_rounding and x.dtype != DType.f16 and not in_norm
    dtype = DType.f64 if doubled else widened(x.dtype)
    subtracted = cx.cast(1 if correction is None else correction, dtype)
    moments = cx.g.var_mean(cx.cast(x, dtype), _dims(cx, x, dims), subtracted)
    return moments.variance, moments.mean


@translates("std_mean.correction")
def std_mean(cx: Context, *args: Any, **kwargs: Any) -> tuple[Value, Value]:
    variance, average = var_mean(cx, *args, **kwargs)
    return cx.g.apply("sqrt", variance), average


translates("var.correction")(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
translates("std.correction")(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])
translates("prims.var")(
    lambda cx, x, dims, correction=1, **_: var_mean(cx, x, dims, correction=correction)[0]
)


def _scan(reduction: Reduction) -> Callable[..., Value]:
    return lambda cx, x, dim, **_: cx.g.scan(reduction, cx.at_least_1d(x, cx.dtype), cx.dim(x, dim))


translates("cumsum")(_scan(Reduction.sum))
translates("cumprod")(_scan(Reduction.prod))


def _running_extreme(reduction: Reduction) -> Callable[..., tuple[Value, Value]]:
    def scan(cx: Context, x: Tensor, dim: Size) -> tuple[Value, Value]:
        """Of equal elements, and of NaNs, eager names the last."""
        g, axis, value = cx.g, cx.dim(x, dim), cx.at_least_1d(x)
        extremes = g.scan(reduction, value, axis)
        leads = g.apply("or", g.apply("eq", value, extremes), g.isnan(value))
        positions = g.apply("select", leads, g.iota(g.shape(value), axis), 0)
        return extremes, g.scan(Reduction.max, positions, axis)

    return scan


translates("cummax")(_running_extreme(Reduction.max))
translates("cummin")(_running_extreme(Reduction.min))


@translates("_softmax")
def softmax(cx: Context, x: Tensor, dim: Size, half_to_float: bool) -> Value:
    return cx.g.softmax(cx.at_least_1d(x, cx.dtype), cx.dim(x, dim))


@translates("_log_softmax")
def log_softmax(cx: Context, x: Tensor, dim: Size, half_to_float: bool) -> Value:
    return cx.g.log_softmax(cx.at_least_1d(x, cx.dtype), cx.dim(x, dim))


@translates("native_layer_norm")
def layer_norm(
    cx: Context,
    x: Tensor,
    shape: Sequence[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: Scalar,
) -> tuple[Value, Value, Value]:
    dims = list(range(x.rank - len(shape), x.rank))
    scale, shift = (None if t is None else t.value for t in (weight, bias))
    normalized = cx.g.normalize(x.value, dims, scale, shift, cx.cast(epsilon, widened(x.dtype)))
    return normalized.result, normalized.mean, normalized.inverse_deviation
