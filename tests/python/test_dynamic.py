"""Sizes and Python numbers that change from call to call."""

import pytest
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


@pytest.mark.parametrize("dynamic", [None, True])
def test_python_integers_do_not_wrap(dynamic):
    def fn(x, seed):
        mixed = seed * 6364136223846793005 + 1442695040888963407
        return x + mixed % 1000, x * (seed * seed * seed // 2**40), mixed, x.numel() * 2**61 // 7

    calls = [(torch.randn(n), seed) for n, seed in [(3, 2), (5, 12345), (9, -99), (3, 2**31)]]
    check(fn, *calls, dynamic=dynamic, strict=False)


def test_an_integer_that_outgrows_64_bits_only_later():
    def fn(x, n):
        return x + n * n % 1000

    calls = [(torch.randn(3), n) for n in (5, 2**40 + 1, 2**70 + 3, 7)]
    check(fn, *calls, dynamic=True, strict=False)


def test_batch_norm_trains_with_symbolic_sizes():
    def fn(x, w, b, mean, var):
        return F.batch_norm(x, mean, var, w, b, training=True).relu()

    calls = [(leaf(n, 3, 7), leaf(3), leaf(3), torch.zeros(3), torch.ones(3)) for n in (4, 9)]
    check(fn, *calls, dynamic=True, rtol=1e-4, atol=1e-4)


def test_group_norm_trains_with_symbolic_channels():
    calls = [(leaf(3, c, 7), leaf(c), leaf(c)) for c in (4, 10)]
    check(lambda x, w, b: F.group_norm(x, 2, w, b), *calls, dynamic=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x * 3).softmax(-1),
        pytest.param(lambda x: F.layer_norm(x.t() + 5, (8,)), marks=pytest.mark.full),
        pytest.param(lambda x: F.gelu(x[:, 1:] + x[0, :-1]), marks=pytest.mark.full),
        pytest.param(lambda x: x.square().mean(0), marks=pytest.mark.full),
    ],
)
def test_200_lengths_share_few_variants_of_a_kernel(fn, tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSFUSE_CACHE_DIR", str(tmp_path))
    run, before = compiled(fn, dynamic=True), _native.kernels_compiled()
    for n in [*range(9, 109), *range(109, 4209, 41)]:
        x = torch.randn(8, n)
        torch._dynamo.mark_static(x, 0)
        torch.testing.assert_close(run(x), fn(x), rtol=1e-4, atol=1e-4)
    print(f"{(count := _native.kernels_compiled() - before)} variants")
    assert 1 <= count <= 8


@pytest.mark.cpu
def test_an_item_feeds_a_kernel_and_python():
    def fn(x, count):
        peak = x.max().item()
        return x * (peak + 1) + count.item(), peak

    check(fn, (torch.randn(9), torch.tensor(3)), (torch.randn(9), torch.tensor(-1)), exact=True)


@pytest.mark.cpu
@pytest.mark.skipif(torch.__version__ < "2.11", reason="PyTorch cannot trace it")
def test_a_tensor_of_rank_zero_selects():
    x = torch.randn(4, 3)
    check(lambda x, i: x[i] * 2, (x, torch.tensor(-1)), (x, torch.tensor(2)), exact=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_work_on_sizes_that_depend_on_data_is_fused(dynamic):
    def fn(x):
        rows = (x * 2)[x[:, 0] > 0]
        return rows.softmax(-1).sum(0) + x, (rows - 1).t(), x.nonzero().shape[0]

    x = torch.rand(20, 3)
    calls = [(x - share,) for share in (0.5, 0, 1, x[:, 0].sort().values[-2])]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(fn, *calls, dynamic=dynamic)


def test_gradients_flow_through_sizes_that_depend_on_data():
    def fn(x, routes):
        (chosen,) = torch.where(routes == 1)
        return torch.zeros_like(x).index_add(0, chosen, F.silu(x[chosen]) * 2)

    calls = [(leaf(6, 9), torch.tensor(r)) for r in ([1, 0, 1, 1, 0, 0], [0] * 6, [0] * 5 + [1])]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(fn, *calls)


@pytest.mark.cpu
def test_an_item_may_be_a_size():
    def fn(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        head = x[:n] if slices else x[torch.arange(n)]
        return head.exp() + torch.arange(n), x.sum() * n

    slices = torch.__version__ >= "2.12"  # Earlier releases cannot trace it.
    check(fn, *[(torch.randn(9), torch.tensor(n)) for n in (4, 0, 1, 9)])
    with pytest.raises(RuntimeError):
        compiled(fn)(torch.randn(9), torch.tensor(10))
