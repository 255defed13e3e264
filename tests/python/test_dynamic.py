"""Sizes and Python numbers that change from call to call."""

import torch
import torch.nn.functional as F
from harness import check, compiled, leaf

from crossfuse import _native


def test_size_arithmetic_follows_python():
    def fn(x):
        n = x.shape[0]
        padded = F.pad(x, (0, 0, 0, -n % 8), value=2.0)
        return padded * 3, x[n // 2 :] + n, x[-3:] / n, x * (1 / n), x.roll(n - 1, 0), n * 2 + 1

    check(fn, *[(torch.randn(n, 5),) for n in (11, 14, 16, 4)], dynamic=True, exact=True)


def test_a_block_count_that_is_one_broadcasts():
    def fn(x):
        blocks = x.reshape(x.shape[0], x.shape[1] // 8, 8)
        return (blocks / blocks.abs().amax((1, 2), keepdim=True)).flatten(1).t() * 2

    check(fn, *[(torch.randn(s),) for s in ((6, 40), (3, 24), (5, 8))], dynamic=True, exact=True)


def test_number_arguments_are_never_stale():
    def fn(x, scale, shift):
        return x * scale + shift, x[shift] * 2

    x = torch.randn(6, 21)
    calls = [(x, scale, shift) for scale, shift in ((0.3, 2), (1.25, 3), (3.0, -2), (0.3, -4))]
    check(fn, *calls, dynamic=True, exact=True)


def test_batch_norm_trains_with_symbolic_sizes():
    def fn(x, w, b, mean, var):
        return F.batch_norm(x, mean, var, w, b, training=True).relu()

    calls = [(leaf(n, 3, 7), leaf(3), leaf(3), torch.zeros(3), torch.ones(3)) for n in (4, 9)]
    check(fn, *calls, dynamic=True, rtol=1e-4, atol=1e-4)


def test_group_norm_trains_with_symbolic_channels():
    calls = [(leaf(3, c, 7), leaf(c), leaf(c)) for c in (4, 10)]
    check(lambda x, w, b: F.group_norm(x, 2, w, b), *calls, dynamic=True, rtol=1e-4, atol=1e-4)


def test_many_lengths_share_few_kernels():
    fn = compiled(lambda x: (x * 3).softmax(-1), dynamic=True)
    before = _native.kernels_compiled()
    for n in range(2, 120):
        x = torch.randn(3, n + 2)
        torch.testing.assert_close(fn(x), (x * 3).softmax(-1))
    assert _native.kernels_compiled() - before <= 8


def test_an_item_feeds_a_kernel_and_python():
    def fn(x, count):
        peak = x.max().item()
        return x * (peak + 1) + count.item(), peak

    check(fn, (torch.randn(9), torch.tensor(3)), (torch.randn(9), torch.tensor(-1)), exact=True)


def test_a_tensor_of_rank_zero_selects():
    x = torch.randn(4, 3)
    check(lambda x, i: x[i] * 2, (x, torch.tensor(-1)), (x, torch.tensor(2)), exact=True)


def test_sizes_that_depend_on_data():
    def fn(x):
        return (x * 2)[x > 0].sum() + x, x.nonzero().shape[0]

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        profile = check(fn, (torch.randn(20),), (-torch.rand(20),), strict=False)
    assert "aten.nonzero.default" in {fallback.op for fallback in profile.fallbacks}
