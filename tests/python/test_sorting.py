"""Sorts, and the ops that pick elements by their rank."""

import math

import pytest
import torch
from harness import check, check_each, compiled, expressions, leaf

# Of equal elements, eager may pick any unless it is asked to be stable.
WITH_TIES = """
    x.sort(stable=True); x.sort(dim=1, descending=True, stable=True); x.mT.sort(dim=1, stable=True)
    x.argsort(dim=0, stable=True); x.msort() + 0; x[0, 0, 0].sort(); x[:0].sort(); x[..., :1].sort()
    x.flatten()[:250].sort(descending=True, stable=True)
"""
ORDERED = """
    x.topk(2)[0] + 0; x.topk(9, largest=False)[0] + 0; x.topk(0, 1)[0]; x.kthvalue(3)[0] + 0
    x.median(2)[0] + 0; x[0].median() + 0; x[0].nanmedian() + 0; x.nanmedian(1, True)[0] + 0
"""
DISTINCT = """
    x.topk(2); x.topk(12); x.topk(3, 1, False); x.mT.topk(7, 1); x[0, 0, 0].topk(1)
    x.kthvalue(1); x.kthvalue(4, 1, True); x.median(0); x.median(2, True); x.nanmedian(2)
    x.quantile(0.3, 2); x.sort(); x.argsort(0, True)
"""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int64", "uint8", "bool"])
def test_ties_and_special_values(dtype):
    x = torch.randint(-3, 4, (3, 5, 40)).to(getattr(torch, dtype))
    if x.is_floating_point():
        x[0, :, 3:9] = torch.tensor([math.nan, -0.0, math.inf, -math.nan, -math.inf, 0.0])
        x[1, :, 0] = math.nan
    elif dtype == "int64":
        x[0, :, :2] = torch.tensor([2**63 - 1, -(2**63)])
    text = WITH_TIES + ORDERED * (dtype != "bool")
    if dtype == "int64" and x.is_cpu:
        text += "x.mode()[0]; x.mode(1, True)"
    check_each(expressions("x", text), (x,), exact=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_positions(dynamic):
    calls = [(torch.randn(3, 5, n),) for n in ((40, 13, 200) if dynamic else (40,))]
    check_each(expressions("x", DISTINCT), *calls, dynamic=dynamic)


def test_gradients():
    table = expressions("x", "x.sort(0)[0]; x.topk(3)[0]; x.median(1)[0]; x.kthvalue(2)[0]")
    check_each(table, (leaf(4, 11),))


@pytest.mark.cpu
@pytest.mark.parametrize("shape", [(1, 300_000), (40, 3000)])
def test_long_rows(shape):
    x = torch.randperm(math.prod(shape)).view(shape).float() - 1000
    check_each(expressions("x", "x.sort(); x.topk(50); x.median(1); x.long().sort(0)"), (x,))


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_first_ranks_of_long_rows_with_ties_and_extremes(dtype):
    limits = torch.iinfo(dtype)
    x = torch.randint(-2, 3, (4, 3000), dtype=dtype)
    x[1] = limits.max
    x[2, ::100], x[2, 1::200] = limits.min, limits.max
    x[3] = torch.arange(3000) // 7
    table = expressions("x", "x.topk(50)[0] + 0; x.topk(50, largest=False)[0] + 0")
    check_each(table, (x,), exact=True)


def test_a_router_is_two_kernels():
    def route(logits):
        shares, experts = logits.softmax(-1).topk(2)
        return shares / shares.sum(-1, keepdim=True), experts

    assert len(check(route, (torch.randn(64, 8),)).launches) <= 2


@pytest.mark.cpu
def test_the_best_logits_at_a_temperature_are_one_kernel():
    assert len(check(lambda x: (x / 0.7).topk(50), (torch.randn(2, 5000),)).launches) == 1


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (2, False), (3, True)])
def test_multinomial_follows_its_weights(count, replacement):
    draw = compiled(lambda weights: torch.multinomial(weights, count, replacement))
    weights = torch.tensor([0.0, 1, 3, 0, 4, 0])
    drawn = draw(weights.expand(20_000, 6))
    shares = drawn[:, 0].bincount(minlength=6) / len(drawn)
    torch.testing.assert_close(shares, weights / 8, atol=0.015, rtol=0)
    assert drawn.shape == (20_000, count)
    assert (weights[drawn] > 0).all()
    assert (drawn[:, 0] == drawn[:, -1]).any() == (replacement or count == 1)


@pytest.mark.cpu
@pytest.mark.parametrize("weights", [[1, -1], [1, math.nan], [1, math.inf], [0, 0]])
def test_multinomial_refuses_what_is_no_distribution(weights):
    with pytest.raises(RuntimeError, match="probabilit"):
        compiled(lambda x: torch.multinomial(x, 1))(torch.tensor(weights, dtype=torch.float32))
