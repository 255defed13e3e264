"""Random ops. They follow PyTorch's generator, but draw other numbers than eager does."""

from __future__ import annotations

from typing import Any

from crossfuse._native import DType, Value
from crossfuse.pytorch.context import Context, Operand, Scalar, translates
from crossfuse.pytorch.values import Tensor, Untranslatable, widened


def _seed(cx: Context, options: dict[str, Any]) -> Value:
    if options.get("generator") is not None or options.get("pin_memory"):
        raise Untranslatable("it has a generator of its own, or its result is pinned")
    return cx.importer.next_seed()


@translates("rand rand_like")
def uniform(cx: Context, *_: Any, **options: Any) -> Value:
    return cx.g.uniform(_seed(cx, options), cx.shape, cx.dtype)


@translates("randn randn_like")
def normal(cx: Context, *_: Any, **options: Any) -> Value:
    return cx.g.normal(_seed(cx, options), cx.shape, cx.dtype)


@translates("bernoulli.p bernoulli.Tensor")
def bernoulli(cx: Context, _: Tensor, chance: Operand, **options: Any) -> Value:
    draws = cx.g.uniform(_seed(cx, options), cx.shape, DType.f32)
    return cx.g.apply("lt", draws, cx.operand(chance, DType.f32))


translates("bernoulli")(lambda cx, x, **options: bernoulli(cx, x, x, **options))


@translates("native_dropout")
def dropout(cx: Context, x: Tensor, chance: Scalar, train: bool | None) -> tuple[Value, Value]:
    g = cx.g
    if train is False:
        return x.value, g.full([], True, DType.bool)
    kept_share = 1.0 - cx.constant(chance)
    kept = bernoulli(cx, x, kept_share)
    # A product, where a selection would hide a dropped NaN that eager shows.
    masked = g.apply("mul", g.widen(x.value), g.cast(kept, widened(x.dtype)))
    return g.apply("mul", masked, 1 / kept_share if kept_share else 0.0), kept
