"""Reductions and softmax, and what fuses around them."""

import itertools

import pytest
import torch
from harness import check, check_each, expressions, leaf

FULL = pytest.mark.full
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def test_each_reduction_of_each_float_type():
    def program(tensors):
        ops = (torch.sum, torch.mean, torch.amax)
        return [op(x * 2.0, dim=[dim]) for x in tensors for op in ops for dim in (-1, 1)]

    check(program, ([torch.randn(5, 4, 18).to(dtype) for dtype in FLOATS],))


@pytest.mark.parametrize(
    "shape",
    [
        (5, 6, 11),
        pytest.param((6, 4, 7, 3, 13), marks=FULL),
        pytest.param((130, 9, 8, 33), marks=FULL),
    ],
)
def test_sums_over_every_set_of_dims(shape):
    dims = range(len(shape))
    subsets = [chosen for count in dims for chosen in itertools.combinations(dims, count + 1)]

    def program(x, y):
        return [(x + y).sum(chosen, keepdim=keep) for chosen in subsets for keep in (False, True)]

    # Small integers have the same sum in every order.
    check(program, tuple(torch.randint(-8, 9, (2, *shape)).float()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "source",
    [
        "(x + y).sum(0) + x",
        "(x + 1).sum((0, 1, 2))",
        "(x + y + z).sum(0)",
        "(z + 1).sum(0).sum(0)",
    ],
)
def test_a_sum_fuses_with_its_neighbours(source):
    args = torch.randn(7, 4, 8), torch.randn(4, 8), torch.randn(1, 4, 8)
    assert len(check_each(expressions("x, y, z", source), args).launches) == 1


def test_totals_of_one_value_broadcast_to_equal_or_different_shapes():
    def program(x, y, z, other):
        shared = x + 12
        first = (shared + y).sum()
        return first + (shared + z).sum(), first + (shared + other).sum()

    check(program, (torch.randn(9, 16), *torch.randn(2, 4, 9, 16), torch.randn(2, 9, 16)))


def test_dims_and_target_sizes_may_be_arguments():
    def program(x, y, dims, keepdim, size):
        return (x + y).sum(dims, keepdim=keepdim), (x + y).sum_to_size(size)

    first = *torch.randn(2, 3, 4, 4), (0, 1), False, (4, 1)
    second = *torch.randn(2, 3, 5, 8), (0, 1), True, (5, 1)
    check(program, first, second, dynamic=None)


def test_a_reduction_whose_shape_alone_is_used_never_runs():
    def program(x, y):
        return (x + y).relu().sum((1, 3)).shape

    assert check(program, tuple(torch.randn(2, 2, 3, 4, 5))).launches == []


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("lengths", [[67], pytest.param([256, 1024, 4096], marks=FULL)], ids=str)
def test_softmax_along_each_dim(dtype, lengths):
    def operands(dim, length):
        return torch.randn(2, *(length if d == dim else 5 for d in range(4))).to(dtype).unbind()

    cases = [(*operands(dim, length), dim) for dim in range(4) for length in lengths]
    profile = check(lambda cases: [(x + y).softmax(dim) for x, y, dim in cases], (cases,))
    assert len(profile.launches) <= len(cases)


def test_softmax_into_a_wider_type_and_its_gradient():
    args = leaf(6, 5, dtype=torch.float16), leaf(6, 5, dtype=torch.float16)
    check(lambda x, y: (x * y).softmax(0, dtype=torch.float32), args)


def test_ops_in_place_on_an_intermediate_fuse():
    def program(x):
        shares = x.softmax(0)
        shares += x
        return shares.relu_()

    assert len(check(program, (torch.randn(6, 3),)).launches) == 1
