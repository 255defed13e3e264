"""Max pooling's gradient, in a form that lets the forward save little."""

from __future__ import annotations

import contextvars
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from crossfuse.pytorch.torch_internals import suggest_memory_format

aten = torch.ops.aten
_tracing_plainly = contextvars.ContextVar("tracing_plainly", default=False)


def _plainly(op: Any, *operands: Any) -> Any:
    """Traces the op that is being decomposed."""
    token = _tracing_plainly.set(True)
    try:
        return op(*operands)
    finally:
        _tracing_plainly.reset(token)


def max_pool_backward(grad: torch.Tensor, x: torch.Tensor, *settings: Any) -> Any:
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
