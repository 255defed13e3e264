"""Reductions, scans and batch norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from crossfuse._native import DType, Expr, Reduction, Value
from crossfuse.errors import InvalidArgumentError
from crossfuse.nvfuser.builder import Builder, Operand, Term, op, product
from crossfuse.nvfuser.dtypes import DataType, native
from crossfuse.pytorch.tensors import FLOATS, widened

Dims = Sequence[int] | int | None
_RENAMED = {"axes": "dims", "axis": "dims", "dim": "dims", "keep_dim": "keepdim"}


def _reduced_dims(b: Builder, x: Term, dims: Dims) -> list[int]:
    rank = len(b.shape(x))
    if dims is None or rank == 0:
        return list(range(rank))
    if dims == []:
        raise InvalidArgumentError("no dim is named")
    return sorted(b.dims([dims] if isinstance(dims, int) else dims, rank))


def _with_kept(b: Builder, reduced: Value, x: Term, dims: list[int], keepdim: bool) -> Term:
    shape = [Expr(1) if d in dims else size for d, size in enumerate(b.shape(x))]
    return Term(b.g.reshape(reduced, shape) if keepdim else reduced)


def _reduction(reduction: Reduction) -> Callable[..., Term]:
    def reduce(
        b: Builder,
        arg: Term,
        dims: Dims | DataType = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
    ) -> Term:
        if isinstance(dims, DataType):
            return reduce(b, arg, dtype=dims)
        axes, value = _reduced_dims(b, arg, dims), arg.value
        if dtype is not DataType.Null:
            value = b.cast(arg, native(dtype))
        elif reduction in (Reduction.sum, Reduction.prod) and b.dtype(arg) not in FLOATS:
            value = b.cast(arg, DType.i64)
        return _with_kept(b, b.g.reduce(reduction, value, axes), arg, axes, keepdim)

    return reduce


def _scan(reduction: Reduction, combine: str) -> Callable[..., Term]:
    def scan(b: Builder, arg: Term, dim: int, init: Operand | None = None) -> Term:
        value = b.g.scan(reduction, b.tensor(arg), b.dim(dim, len(b.shape(arg))))
        return Term(
            value if init is None else b.g.apply(combine, b.cast(init, b.dtype(arg)), value)
        )

    return scan


for _name, _combine in {"sum": "add", "prod": "mul", "min": "min", "max": "max"}.items():
    op(_name, **_RENAMED)(_reduction(Reduction[_name]))
    op(f"cum{_name}")(_scan(Reduction[_name], _combine))


@op("var_mean", **_RENAMED)
def var_mean(
    b: Builder, arg: Term, dims: Dims, correction: int = 1, keepdim: bool = False
) -> tuple[Term, ...]:
    axes = _reduced_dims(b, arg, dims)
    moments = b.g.var_mean(b.g.widen(arg.value), axes, correction)
    return tuple(_with_kept(b, x, arg, axes, keepdim) for x in (moments.variance, moments.mean))


@op("var", **_RENAMED)
def var(b: Builder, arg: Term, dims: Dims, correction: int = 1, keepdim: bool = False) -> Term:
    return var_mean(b, arg, dims, correction, keepdim)[0]


@op("welford", **_RENAMED)
def welford(b: Builder, arg: Term, dims: Dims) -> tuple[Term, Term, Term]:
    """The mean, the sum of squared deviations, and the count."""
    g, axes = b.g, _reduced_dims(b, arg, dims)
    count = g.size(product(b.shape(arg)[d] for d in axes))
    moments = g.var_mean(g.widen(arg.value), axes, 0)
    squares = g.apply("mul", moments.variance, g.cast(count, widened(b.dtype(arg))))
    return Term(moments.mean), Term(squares), Term(g.broadcast_to(count, g.shape(squares)))


@op("batch_norm")
def batch_norm(
    b: Builder,
    arg: Term,
    weight: Term | None,
    bias: Term | None,
    running_mean: Term | None,
    running_var: Term | None,
    momentum: Operand,
    eps: Operand,
    training: bool,
    channels_last: bool = False,
) -> tuple[Term, Term, Term]:
    """The result, the mean and the inverse deviation. Training updates the running statistics."""
    g, shape, dtype = b.g, b.shape(arg), widened(b.dtype(arg))
    channel = b.dim(-1 if channels_last else 1, len(shape))
    axes = [d for d in range(len(shape)) if d != channel]
    x = b.cast(arg, dtype)
    if running_mean is not None and running_var is not None and not training:
        mean, variance = b.cast(running_mean, dtype), b.cast(running_var, dtype)
    else:
        moments = g.var_mean(x, axes, 0)
        mean, variance = moments.mean, moments.variance
        unbiased = g.var_mean(x, axes, 1).variance
        for running, seen in ((running_mean, mean), (running_var, unbiased)):
            if running is not None and training:
                b.update(running, g.lerp(b.cast(running, dtype), seen, b.cast(momentum, dtype)))

    scale = g.apply("rsqrt", g.apply("add", variance, b.cast(eps, dtype)))
    affine = [(name, b.cast(t, dtype)) for name, t in (("mul", weight), ("add", bias)) if t]
    for name, per_channel in [("sub", mean), ("mul", scale), *affine]:
        x = g.apply(name, x, g.broadcast(per_channel, shape, [channel]))
    return Term(x), Term(mean), Term(scale)
