"""Scaled dot-product attention and its gradients. The scale and the masks may be inputs."""

from __future__ import annotations

import math

import torch

from crossfuse._native import DType, Expr, Reduction, Value
from crossfuse.errors import InvalidArgumentError
from crossfuse.nvfuser.builder import Builder, Operand, Term, op
from crossfuse.pytorch.tensors import widened


def _product(b: Builder, left: Value, right: Value, summed: tuple[int, int]) -> Value:
    """Over one of the last two dims of each. The left one is rounded to the right one's type."""
    g, rank = b.g, len(b.g.shape(left))
    batch, dims = list(range(rank - 2)), ([rank + summed[0]], [rank + summed[1]])
    return g.contract(
        g.cast(left, g.dtype(right)), right, widened(g.dtype(right)), dims, (batch, batch)
    )


def _by_row(b: Builder, each: Value, like: Value) -> Value:
    return b.g.broadcast(each, b.g.shape(like), list(range(len(b.g.shape(each)))))


def _scale(b: Builder, query: Term, scale: Operand | None) -> Value:
    g, dtype = b.g, widened(b.dtype(query))
    if scale is not None:
        return b.cast(scale, dtype)
    return g.apply("div", 1, g.apply("sqrt", g.cast(g.size(b.shape(query)[-1]), dtype)))


def _scores(b: Builder, query: Term, key: Term, causal: Operand | None, scale: Value) -> Value:
    g = b.g
    if len(b.shape(query)) < 2 or len(b.shape(query)) != len(b.shape(key)):
        raise InvalidArgumentError("the query and the key need one rank, of at least 2")
    scores = g.apply("mul", _product(b, query.value, key.value, (-1, -1)), scale)
    if causal is None or b.term(causal).size == Expr(0):
        return scores
    grid = g.shape(scores)[-2:]
    is_later = g.apply("lt", g.iota(grid, 0), g.iota(grid, 1))
    return g.apply(
        "select", g.apply("and", is_later, b.cast(causal, DType.bool)), -math.inf, scores
    )


def _weights(b: Builder, scores: Value, log_sum_exp: Value) -> Value:
    g = b.g
    shift = g.apply("select", g.apply("eq", log_sum_exp, -math.inf), 0, log_sum_exp)
    return g.apply("exp", g.apply("sub", scores, _by_row(b, shift, scores)))


def _drops(b: Builder, chance: Operand | None) -> bool:
    return chance is not None and b.term(chance).number != 0


def _dropped(b: Builder, x: Value, chance: Operand | None, seed: Value) -> Value:
    if chance is None or not _drops(b, chance):
        return x
    g, share = b.g, b.cast(chance, b.g.dtype(x))
    kept = g.apply("le", share, g.uniform(seed, g.shape(x), g.dtype(x)))
    return g.apply("select", kept, g.apply("div", x, g.apply("sub", 1, share)), 0)


@op("sdpfa_fwd")
def forward(
    b: Builder,
    query: Term,
    key: Term,
    value: Term,
    *,
    bias: Term | None = None,
    mask: Term | None = None,
    dropout_p: Operand | None = None,
    is_causal: Operand | None = None,
    scale: Operand | None = None,
) -> tuple[Term, ...]:
    """The output, the log-sum-exp, and the seed and offset that the backward takes."""
    g, scores = b.g, _scores(b, query, key, is_causal, _scale(b, query, scale))
    if bias is not None:
        scores = g.apply("add", scores, b.cast(bias, g.dtype(scores)))
    if mask is not None:
        scores = g.apply("select", b.tensor(mask), scores, -math.inf)
    output, log_sum_exp = g.softmax_contract(scores, b.tensor(value), len(b.shape(query)) - 2)
    seed = b.next_seed() if _drops(b, dropout_p) else g.full([], 0, DType.i64)
    if _drops(b, dropout_p):
        weights = _dropped(b, _weights(b, scores, log_sum_exp), dropout_p, seed)
        output = _product(b, weights, value.value, (-1, -2))
    state = g.broadcast_to(seed, [Expr(2)]), g.full([], 0, DType.i64)
    return (
        Term(g.cast(output, b.dtype(value))),
        Term(log_sum_exp),
        *(Term(x, carried=torch.uint64) for x in state),
    )


@op("sdpfa_bwd")
def backward(
    b: Builder,
    grad_output: Term,
    query: Term,
    key: Term,
    value: Term,
    output: Term,
    log_sumexp: Term,
    dropout_p: Operand | None,
    is_causal: Operand | None,
    philox_seed: Term,
    philox_offset: Term,
    scale: Operand | None = None,
) -> tuple[Term, ...]:
    g, factor, grad = b.g, _scale(b, query, scale), b.tensor(grad_output)
    seed = b.cast(philox_seed, DType.i64)
    seed = g.reshape(g.narrow(seed, 0, 0, 1, 1), []) if g.shape(seed) else seed
    weights = _weights(b, _scores(b, query, key, is_causal, factor), b.tensor(log_sumexp))
    pulls = _dropped(b, _product(b, grad, b.tensor(value), (-1, -1)), dropout_p, seed)
    terms = g.apply("mul", g.widen(grad), g.widen(b.tensor(output)))
    mean = g.reduce(Reduction.sum, terms, [len(g.shape(terms)) - 1])
    slopes = g.apply("mul", weights, g.apply("sub", pulls, _by_row(b, mean, pulls)))
    gradients = (
        g.apply("mul", _product(b, slopes, key.value, (-1, -2)), factor),
        g.apply("mul", _product(b, slopes, query.value, (-2, -2)), factor),
        _product(b, _dropped(b, weights, dropout_p, seed), grad, (-2, -2)),
    )
    return tuple(Term(g.cast(x, b.dtype(query))) for x in gradients)
