"""The batches of gradients that `is_grads_batched` and a vectorized `jacobian` send back.

Each is a tensor with hidden dims, one for each level of nesting. A traced graph addresses memory,
and so would be wrong on them even if PyTorch ran it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from crossfuse.pytorch.graphs import BoxedFunction
from crossfuse.pytorch.torch_internals import (
    add_batch_dim,
    is_legacy_batchedtensor,
    remove_batch_dim,
)

_LEVELS = range(1, 64)


def _is_batched(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and is_legacy_batchedtensor(x)


@dataclass(frozen=True)
class Batch:
    level: int
    size: int

    def map(self, function: BoxedFunction, arguments: list[Any]) -> tuple[Any, ...]:
        """Calls `function` on each member, and returns its results as batches."""
        columns = [
            remove_batch_dim(x, self.level, self.size, 0) if _is_batched(x) else [x] * self.size
            for x in arguments
        ]
        rows = [function([column[i] for column in columns]) for i in range(self.size)]
        return tuple(
            None if parts[0] is None else add_batch_dim(torch.stack(parts), 0, self.level)
            for parts in zip(*rows, strict=True)
        )


def find(gradients: Sequence[Any]) -> Batch | None:
    """The innermost batch that any of them belongs to."""
    for level in reversed(_LEVELS):
        for x in filter(_is_batched, gradients):
            # A tensor that lacks the level is expanded to the size given.
            if size := len(remove_batch_dim(x, level, 0, 0)):
                return Batch(level, size)
    return None
