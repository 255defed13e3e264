"""Matrix products, which are generated or left to PyTorch by the rule of torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from crossfuse._calls import Call
from crossfuse._native import Expr, TensorRef, Value
from crossfuse.errors import InvalidArgumentError
from crossfuse.nvfuser.builder import Builder, Term, op, product
from crossfuse.pytorch.tensors import widened


def _contraction(b: Builder, left: Value, right: Value) -> Value:
    """[..., m, k] times [..., n, k], not yet rounded. Either may be a vector."""
    g = b.g
    left_shape, right_shape = g.shape(left), g.shape(right)
    if not left_shape or not right_shape or g.dtype(left) != g.dtype(right):
        raise InvalidArgumentError("it takes two tensors of one type, each with a dim")
    for excess in (left_shape[-1] - right_shape[-1], right_shape[-1] - left_shape[-1]):
        g.require(excess, "the contracted dims differ in size")
    batch: list[Expr] = []
    if len(left_shape) > 1 and len(right_shape) > 2:
        extra = len(left_shape) - len(right_shape)
        ours, theirs = [Expr(1)] * -extra + left_shape[:-2], [Expr(1)] * extra + right_shape[:-2]
        batch = [y if x == 1 else x for x, y in zip(ours, theirs, strict=True)]
        left = g.broadcast_to(left, batch + left_shape[-2:])
        right = g.broadcast_to(right, batch + right_shape[-2:])
    dims = list(range(len(batch)))
    summed = [len(g.shape(left)) - 1], [len(g.shape(right)) - 1]
    return g.contract(left, right, widened(g.dtype(left)), summed, (dims, dims))


def _is_generated(b: Builder, operands: Sequence[Term], shape: list[Expr]) -> bool:
    """A graph serves every value of its symbols, so the largest ones decide."""
    rank = len(b.shape(operands[1]))
    if rank == 1 or len(b.shape(operands[0])) == 1:
        m, n = Expr(1), product(shape)
    else:
        m, n = product(shape[:-1]) if rank == 2 else shape[-2], shape[-1]
    return b.products.choose(b.dtype(operands[0]), m.highest, n.highest)[0]


def _finish(
    b: Builder, function: Callable[..., torch.Tensor], operands: Sequence[Term], generated: Value
) -> Term:
    """`generated` gives the shape, and is itself the result unless `function` is chosen."""
    dtype, shape = b.dtype(operands[0]), b.g.shape(generated)
    if _is_generated(b, operands, shape):
        return Term(b.g.cast(generated, dtype))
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
    return _finish(b, torch.matmul, [arg1, arg2], _contraction(b, b.tensor(arg1), right))


@op("linear")
def linear(b: Builder, arg1: Term, arg2: Term, bias: Term | None = None) -> Term:
    if len(b.shape(arg2)) > 2:
        raise InvalidArgumentError("the weight has more than two dims")
    value, operands = _contraction(b, b.tensor(arg1), arg2.value), [arg1, arg2]
    if bias is not None:
        if b.dtype(bias) != b.dtype(arg1):
            raise InvalidArgumentError("the bias has another type than the input")
        value = b.g.apply("add", value, b.g.broadcast_to(b.g.widen(bias.value), b.g.shape(value)))
        operands.append(bias)
    return _finish(b, torch.nn.functional.linear, operands, value)
