"""Triangular systems, compiled."""

import math

import pytest
import torch
from harness import check, leaf


def system(*shape):
    return torch.randn(*shape, shape[-1]) * 0.2 + torch.eye(shape[-1]) * 2


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("left", [False, True])
def test_every_form_broadcasts_and_ignores_the_other_triangle(upper, left):
    def fn(a, b):
        return [
            torch.linalg.solve_triangular(a, b, upper=upper, left=left, unitriangular=is_unit)
            for is_unit in (False, True)
        ]

    is_outside = torch.ones(19, 19, dtype=torch.bool).triu(1)
    a = system(2, 1, 19).masked_fill(is_outside.T if upper else is_outside, math.nan)
    check(fn, (a, torch.randn((3, 19, 5) if left else (3, 5, 19))), rtol=1e-4, atol=1e-4)


def test_gradients():
    def fn(a, b):
        return torch.linalg.solve_triangular(a, b, upper=False)

    check(fn, (system(2, 10).double().requires_grad_(), leaf(2, 10, 3, dtype=torch.float64)))
