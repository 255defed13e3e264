"""Random ops. They follow PyTorch's generator, but draw other numbers than eager does."""

from __future__ import annotations

from typing import Any

import torch

from crossfuse._native import DType, Graph, TensorRef, Value, Wiring
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.operators import library
from crossfuse.pytorch.run.target import target_of
from crossfuse.pytorch.tensors import DTYPES
from crossfuse.pytorch.translate.context import TRANSLATIONS, Context, Translation, translates
from crossfuse.pytorch.translate.values import Tensor

aten = torch.ops.aten

# For each random op, the one that makes its result without the numbers, and whether it is normal.
UNDRAWN = {
    aten.rand.default: (aten.empty.memory_format, False),
    aten.rand_like.default: (aten.empty_like.default, False),
    aten.randn.default: (aten.empty.memory_format, True),
    aten.randn_like.default: (aten.empty_like.default, True),
}


@translates("rand rand_like randn randn_like")
def draw(cx: Context, *_: Any, **options: Any) -> Value:
    if options.get("generator") is not None or options.get("pin_memory"):
        raise Untranslatable("it has a generator of its own, or its result is pinned")
    distribution = cx.g.normal if UNDRAWN[cx.node.target][1] else cx.g.uniform
    return distribution(cx.builder.next_seed(), cx.shape, cx.dtype)


def _keyed(g: Graph, seed: Value, stream: int, normal: bool, shape: Any, dtype: DType) -> Value:
    return (g.normal if normal else g.uniform)(g.apply("add", seed, stream), shape, dtype)


def _redraw(cx: Context, _: Tensor, seed: Tensor, stream: int, normal: bool) -> Value:
    return _keyed(cx.g, seed.value, stream, normal, cx.shape, cx.dtype)


def _redraw_alone(
    like: torch.Tensor, seed: torch.Tensor, stream: int, normal: bool
) -> torch.Tensor:
    """The same numbers, for a graph that PyTorch runs: the other direction may be fused."""
    g, wiring = Graph(), Wiring(1)
    key = g.input(DType.i64, [], "seed")
    g.output(_keyed(g, key, stream, normal, list(like.shape), DTYPES[like.dtype]))
    wiring.add_input(0, None, False, False)
    runner = target_of(torch.device("cpu"), None).runner(g, wiring, TensorRef(0))
    return torch.empty_like(like).copy_(runner.call(seed.cpu()))


library.define("redraw(Tensor like, Tensor seed, int stream, bool normal) -> Tensor")
library.impl("redraw", _redraw_alone, "CompositeExplicitAutograd")
library.impl("redraw", lambda like, *_: torch.empty_like(like), "Meta")
# Random numbers in the form of `like`, which depend only on the seed and the stream.
REDRAW = torch.ops.crossfuse.redraw.default
TRANSLATIONS[REDRAW] = Translation(_redraw, view=False)
