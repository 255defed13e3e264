"""Results have eager's strides, whatever order the operands' dims have in memory."""

import itertools

import pytest
import torch
from harness import check

ORDERS = list(itertools.permutations(range(3)))
ORDER_PAIRS = list(itertools.product(ORDERS, ORDERS))
# The default run takes each order once on either side.
SOME_OR_ALL = pytest.mark.parametrize(
    "orders",
    [
        pytest.param(list(zip(ORDERS, ORDERS[1:] + ORDERS[:1], strict=True)), id="some"),
        pytest.param(ORDER_PAIRS, id="all", marks=pytest.mark.full),
    ],
)


def stored(shape, order):
    return torch.empty_permuted(shape, order).normal_()


@SOME_OR_ALL
def test_sums_of_two_orders_with_any_dim_broadcast(orders):
    shape = (5, 6, 9)
    narrowed = [shape, (1, 6, 9), (5, 1, 9), (5, 6, 1)]
    pairs = [(stored(shape, a), stored(other, b)) for a, b in orders for other in narrowed]
    check(lambda pairs: [(x + y).relu() for x, y in pairs], (pairs,), exact=True)


@SOME_OR_ALL
def test_reductions_of_two_orders(orders):
    subsets = [dims for count in (1, 2) for dims in itertools.combinations(range(3), count)]
    pairs = [(stored((5, 6, 9), a), stored((5, 6, 9), b)) for a, b in orders]
    check(lambda pairs: [(x + y).sum(dims) for x, y in pairs for dims in subsets], (pairs,))


def test_channels_last_survives_broadcasts():
    def program(x, others):
        mixed = [x * y + 2.0 for y in others]
        return mixed, x.relu() + 1.0, x.relu().sum(0), x.mT * others[-1].mT

    shapes = [(3, 4, 5, 1), (3, 4, 1, 6), (3, 1, 5, 6), (1, 4, 5, 6), (3, 4, 1, 1)]
    x, *others = (stored(shape, (0, 2, 3, 1)) for shape in [(3, 4, 5, 6), *shapes])
    check(program, (x, [torch.randn(5, 6), *others]))


def test_a_product_and_its_sum_share_a_launch_in_either_format():
    def program(x, y, scale):
        product = x * y * scale
        return product, product.sum(2)

    for order in ((0, 1, 2, 3), (0, 2, 3, 1)):
        x, y = (stored((3, 4, 10, 16), order) for _ in range(2))
        assert len(check(program, (x, y, 0.5)).launches) == 1
