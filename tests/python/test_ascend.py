"""Programs that broke another compiler on an Ascend NPU, at the sizes that were reported.

Run them with `scripts/simulate ascend pytest tests/python/test_ascend.py`.
"""

import ctypes
import os

import pytest
import torch
from harness import compiled

import crossfuse

pytestmark = pytest.mark.skipif(
    "ascend" not in os.environ.get("CROSSFUSE_SIMULATE", ""), reason="needs the Ascend simulator"
)


def traffic():
    """The bytes that the model's cores have moved by DMA, and by their scalar units."""
    counts = (ctypes.c_uint64 * 3)()
    assert ctypes.CDLL("libascendcl.so").aclsimGetTraffic(counts) == 0
    return counts[0] + counts[1], counts[2]


def check(fn, args, *, elements, expected=None, **tolerance):
    """`elements` is how many f32 the sweeps must read and write. Products are left out."""
    dma, scalar = traffic()
    with crossfuse.profile() as profile:
        result = compiled(fn, device="ascend:0", products="library")(*args)
    torch.testing.assert_close(result, fn(*args) if expected is None else expected, **tolerance)
    assert {launch.device for launch in profile.launches} == {"ascend:0"}
    ratio = (traffic()[0] - dma) / (4 * elements)
    print(f"{fn.__name__}: {ratio:.4f} of the bytes needed")
    assert 1 <= ratio <= 1.2
    assert traffic()[1] == scalar


def test_two_chained_reductions():
    def chained(x, peak):
        shifted = x - peak
        return ((shifted - shifted.exp().sum(1, keepdim=True).log()) * x).sum()

    x, peak = torch.randn(1, 2048, 32128), torch.randn(1, 1, 32128)
    parts = zip(x.split(1004, 2), peak.split(1004, 2), strict=True)
    expected = sum(chained(a.double(), b.double()) for a, b in parts).float()
    check(chained, (x, peak), elements=2 * x.numel(), expected=expected)


def test_a_chain_of_views_after_a_matmul():
    def query(bias, x, weight):
        packed = torch.addmm(bias, x, weight).view(1, 128, 300, 3, 128)
        first = packed.permute(3, 1, 2, 0, 4).squeeze(-2).contiguous()[0]
        return (first.view(128, 2400, 16).permute(1, 0, 2) * 0.25).unsqueeze(0)

    args = torch.randn(384), torch.randn(38400, 128), torch.randn(384, 128).t()
    check(query, args, elements=2 * 38400 * 128, rtol=1e-5, atol=1e-4)


def test_a_reshape_of_a_permuted_sum():
    def merged(a, b, c):
        return c + (a + b).permute(2, 0, 1, 3).reshape(c.shape)

    args = torch.randn(1, 12, 4096, 8), torch.randn(1, 12, 4096, 8), torch.randn(4096, 1, 96)
    check(merged, args, elements=4 * 4096 * 96, rtol=0, atol=0)


def test_an_offloaded_product_moves_each_matrix_once():
    x, weight = (torch.randint(-3, 4, (n, 300)).bfloat16() for n in (50, 60))
    before = traffic()
    result = compiled(torch.nn.functional.linear, device="ascend:0")(x, weight)
    assert torch.equal(result, torch.nn.functional.linear(x, weight))
    assert traffic() == (before[0] + x.nbytes + weight.nbytes + result.nbytes, before[1])
