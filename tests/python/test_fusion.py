"""Programs that should become few launches. They also run on simulated CUDA."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, compiled, leaf


def test_bias_gelu_is_one_launch():
    profile = check(lambda x, b: F.gelu(x + b), (torch.randn(9, 70), torch.randn(70)))
    assert [launch.device for launch in profile.launches] == [DEVICE]
    assert profile.launches[0].bytes_read == 4 * (9 * 70 + 70)
    assert profile.launches[0].bytes_written == 4 * 9 * 70


def test_masked_softmax_is_one_launch():
    def fn(scores, mask):
        return F.softmax((scores * 0.125).masked_fill(mask, -torch.inf), dim=-1)

    mask = torch.ones(33, 33, dtype=torch.bool).triu(1)
    assert len(check(fn, (torch.randn(2, 33, 33).bfloat16(), mask)).launches) == 1


def test_rms_norm_and_its_residual_are_one_launch():
    def fn(x, residual, weight):
        total = x + residual
        return weight * total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6), total

    profile = check(fn, (leaf(7, 130), leaf(7, 130), leaf(130)), rtol=1e-4, atol=1e-4)
    assert len(profile.launches) == 1


def test_reshape_of_a_permutation_is_one_launch():
    def fn(a, b, c):
        return c + (a + b).permute(2, 0, 1, 3).reshape(c.shape)

    args = torch.randn(1, 6, 40, 8), torch.randn(1, 6, 40, 8), torch.randn(40, 1, 48)
    assert len(check(fn, args, exact=True).launches) == 1


def test_narrow_types_round_and_wrap_inside_a_kernel():
    def fn(x, small):
        return x - x.bfloat16().float(), (small * 24).abs() * 24

    check(fn, (torch.randn(300) * 50, torch.arange(300).to(torch.int8)), exact=True)


def test_matmul_runs_between_kernels_and_is_no_fallback():
    def fn(x, w, b):
        return F.linear(x.tanh(), w, b).view(4, 2, 5).transpose(0, 1).relu()

    profile = check(fn, (leaf(4, 6), leaf(10, 6), leaf(10)), products="library")
    assert len(profile.launches) == 2
    assert not profile.fallbacks


def test_inputs_are_updated_in_place():
    def fn(x, cache, rows):
        cache[rows] = x * 2
        x.sub_(x.flip(0))

    check(fn, (torch.randn(2, 19), torch.randn(6, 19), torch.tensor([4, -1])), exact=True)


@pytest.mark.cpu
def test_weights_mapped_from_a_file_may_start_at_any_byte():
    x = torch.randn(5, 40)
    mapped = torch.frombuffer(bytearray(b"." + x.numpy().tobytes()), dtype=x.dtype, offset=1)
    assert mapped.data_ptr() % 4
    torch.testing.assert_close(compiled(lambda w: w.view(5, 40).softmax(1))(mapped), x.softmax(1))


@pytest.mark.cpu
def test_a_bad_index_raises_and_the_next_call_works():
    fn = compiled(lambda x, i: x[i] + 1)
    x = torch.randn(4, 50)
    with pytest.raises(IndexError):
        fn(x, torch.tensor([0, 4]))
    torch.testing.assert_close(fn(x, torch.tensor([0, -1])), x[[0, -1]] + 1)
