"""The losses whose usual pieces round, overflow or treat a NaN otherwise than eager does."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from crossfuse.pytorch.operators import CHECK
from crossfuse.pytorch.tensors import widen

_MEAN, _SUM = 1, 2


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Any:
    """Compares positions where PyTorch's own scatters into zeros, so that it fuses."""
    if x.dim() < 2:
        return NotImplemented
    if reduction == _MEAN:
        grad = grad / total_weight
    counted = target != ignored
    if weight is not None:
        grad = grad * weight[torch.where(counted, target, 0)]
    classes = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.dim() - 2))
    chosen = classes == torch.where(counted, target, -1).unsqueeze(1)
    # The zeros tell chunks/early.py which rows a gradient that is not finite must leave alone.
    return torch.where(chosen, torch.where(counted, -grad, 0.0).unsqueeze(1), 0.0).contiguous()


def mse_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """Rounds the difference before squaring it."""
    difference = x - target
    return _reduced(difference * difference, reduction)


def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    chance, target = widen(x), widen(target)
    CHECK((chance >= 0) & (chance <= 1), "all elements of input should be between 0 and 1")
    CHECK((target >= 0) & (target <= 1), "all elements of target should be between 0 and 1")
    losses = (target - 1) * (-chance).log1p().clamp(min=-100) - target * chance.log().clamp(
        min=-100
    )
    return _reduced(losses if weight is None else losses * weight, reduction).to(x.dtype)


def smooth_l1_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    """A NaN stays one, where its sign would be 0."""
    difference, scaled = widen(x) - target, widen(grad) / (x.numel() if reduction == _MEAN else 1)
    inner = torch.where(difference >= beta, scaled, scaled * difference / beta)
    return torch.where(difference <= -beta, -scaled, inner).to(x.dtype)


def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced((-x * target).to(x.dtype).exp().log1p(), reduction)


def soft_margin_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    power = (-target * x).exp()
    share = -1 / max(x.numel(), 1) if reduction == _MEAN else -1
    return (target * power * share / (power + 1) * grad).to(x.dtype)


def _hinge(margins: Tensor, counted: Tensor) -> Tensor:
    """A NaN is no violation."""
    return torch.where(counted & (margins > 0), margins, 0)


def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Any:
    if p not in (1, 2) or x.dim() == 0:
        return NotImplemented
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    others = torch.arange(rows.shape[1], device=x.device) != labels
    losses = (_hinge(margin - rows.gather(1, labels) + rows, others) ** p).mean(1)
    losses = losses if weight is None else losses * weight[labels[:, 0]]
    return _reduced(losses.view(target.shape if x.dim() == 2 else ()), reduction)


def multilabel_margin_loss_forward(x: Tensor, target: Tensor, reduction: int) -> Any:
    if x.dim() == 0 or x.shape != target.shape:
        return NotImplemented
    rows, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    CHECK((labels >= -1) & (labels < rows.shape[1]), "a target is out of range")
    listed = (labels < 0).cumsum(1) == 0  # A row's labels end at its first negative one.
    classes = torch.arange(rows.shape[1], device=x.device)
    is_target = (torch.where(listed, labels, -1).unsqueeze(2) == classes).any(1)
    margins = 1 - rows.gather(1, torch.where(listed, labels, 0)).unsqueeze(2) + rows.unsqueeze(1)
    losses = _hinge(margins, listed.unsqueeze(2) & ~is_target.unsqueeze(1)).sum((1, 2))
    losses = (losses / rows.shape[1]).view(x.shape[:-1])
    return _reduced(losses, reduction), is_target.to(x.dtype).view(target.shape)
