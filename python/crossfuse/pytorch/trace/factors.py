"""Keeps a changing `alpha`, such as SGD's learning rate under a scheduler, from recompiling.

PyTorch passes a changing float as a tensor only where it is an operand of plain arithmetic.
Anywhere else it compiles the value in, and so compiles again for each. Here the float first
multiplies a tensor of one, and that tensor is the factor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.node import map_arg

from crossfuse.pytorch.tensors import obstacle, widen
from crossfuse.pytorch.torch_internals import example_value, foreach_add_, foreach_sub_


def pass_as_tensors(graph: Graph) -> None:
    """In Dynamo's graph, for the updates in place that optimizers make."""
    signs = {"add_": 1, "sub_": -1, foreach_add_: 1, foreach_sub_: -1}
    for node in graph.nodes:
        if not node.op.startswith("call") or [*node.kwargs] != ["alpha"] or len(node.args) != 2:
            continue
        (targets, terms), alpha = map_arg((node.args, node.kwargs["alpha"]), example_value)
        if node.target not in signs or not isinstance(alpha, torch.SymFloat):
            continue
        several = isinstance(targets, list | tuple) and isinstance(terms, list | tuple)
        if all(map(_suit, targets, terms)) if several else _suit(targets, terms):
            node.args, node.kwargs = (*node.args, node.kwargs["alpha"], signs[node.target]), {}
            node.op, node.target = "call_function", _add_each_ if several else _add_


def _suit(x: Any, term: Any) -> bool:
    """With other operands, a rounding or a gradient could differ from eager's."""
    return (
        all(isinstance(t, torch.Tensor) and not obstacle(t) for t in (x, term))
        and x.is_floating_point()
        and x.dtype == term.dtype
        and x.device == term.device
        and x.grad_fn is None
    )


def _add_(x: torch.Tensor, term: torch.Tensor, alpha: float, sign: int) -> torch.Tensor:
    factor = torch.full((), sign, dtype=torch.float64, device=x.device) * alpha
    wide = widen(x)
    # The CPU rounds the factor to a 16-bit type, and CUDA does not.
    factor = factor.to(x.dtype if x.is_cpu else wide.dtype).to(wide.dtype)
    return x.copy_(torch.addcmul(wide, widen(term), factor))


def _add_each_(
    targets: Sequence[torch.Tensor], terms: Sequence[torch.Tensor], alpha: float, sign: int
) -> None:
    for x, term in zip(targets, terms, strict=True):
        _add_(x, term, alpha, sign)
