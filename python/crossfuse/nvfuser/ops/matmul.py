"""Matrix products, which PyTorch's own kernels compute, as they do under torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from crossfuse._calls import Call
from crossfuse._native import Reduction, TensorRef, Value
from crossfuse.errors import InvalidArgumentError
from crossfuse.nvfuser.builder import Builder, Term, op, product


def _as_reduction(b: Builder, left: Value, right: Value) -> Value:
    """[..., m, k] times [..., n, k], widened. Either may be a vector."""
    g = b.g
    left_shape, right_shape = g.shape(left), g.shape(right)
    if not left_shape or not right_shape or g.dtype(left) != g.dtype(right):
        raise InvalidArgumentError("it takes two tensors of one type, each with a dim")
    for excess in (left_shape[-1] - right_shape[-1], right_shape[-1] - left_shape[-1]):
        g.require(excess, "the contracted dims differ in size")
    if len(left_shape) > 1 and len(right_shape) > 1:
        left = g.reshape(left, [*left_shape[:-1], 1, left_shape[-1]])
        right = g.reshape(right, [*right_shape[:-2], 1, *right_shape[-2:]])
    products = g.apply("mul", g.widen(left), g.widen(right))
    return g.reduce(Reduction.sum, products, [len(g.shape(products)) - 1])


def _by_library(
    b: Builder, function: Callable[..., torch.Tensor], operands: Sequence[Term], reduction: Value
) -> Term:
    """`reduction` gives the shape, and is itself the result where there is no PyTorch."""
    dtype, shape = b.dtype(operands[0]), b.g.shape(reduction)
    if b.standalone:
        return Term(b.g.cast(reduction, dtype))
    orders = [x.permutes and x.permutes[1] for x in operands]

    def run(*tensors: torch.Tensor) -> torch.Tensor:
        pairs = zip(tensors, orders, strict=True)
        with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            return function(*(x.permute(order) if order else x for x, order in pairs))

    stored = [x.permutes[0] if x.permutes else x.value for x in operands]
    value = b.g.call(function.__name__, stored, pure=True)
    call = Call(value, run, tuple(map(TensorRef, range(len(stored)))))
    b.calls.append(call)
    strides = [product(n.max(1) for n in shape[d + 1 :]) for d in range(len(shape))]
    return Term(call.result(b.g, 0, dtype, shape, strides))


@op("matmul")
def matmul(b: Builder, arg1: Term, arg2: Term) -> Term:
    rank, right = len(b.shape(arg2)), arg2.value
    if rank > 1:
        right = b.g.permute(right, [*range(rank - 2), rank - 1, rank - 2])
    return _by_library(b, torch.matmul, [arg1, arg2], _as_reduction(b, b.tensor(arg1), right))


@op("linear")
def linear(b: Builder, arg1: Term, arg2: Term, bias: Term | None = None) -> Term:
    if len(b.shape(arg2)) > 2:
        raise InvalidArgumentError("the weight has more than two dims")
    value, operands = _as_reduction(b, b.tensor(arg1), arg2.value), [arg1, arg2]
    if bias is not None:
        if b.dtype(bias) != b.dtype(arg1):
            raise InvalidArgumentError("the bias has another type than the input")
        value = b.g.apply("add", value, b.g.broadcast_to(b.g.widen(bias.value), b.g.shape(value)))
        operands.append(bias)
    return _by_library(b, torch.nn.functional.linear, operands, value)
