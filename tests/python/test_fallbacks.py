"""What runs in PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, compiled

seen = []


@torch.library.custom_op("crossfuse_test::transposed_copy", mutates_args=())
def transposed_copy(x: torch.Tensor, label: int) -> torch.Tensor:
    if x.isnan().any():
        raise KeyError("a NaN")
    seen.append(label)
    return x.t().clone(memory_format=torch.contiguous_format).t()


@transposed_copy.register_fake
def _(x, label):
    return x.new_empty(x.shape)  # Not the real strides.


@torch.library.custom_op("crossfuse_test::double_in_place", mutates_args=("x",))
def double_in_place(x: torch.Tensor) -> None:
    x.mul_(2)


def ops_of(profile):
    return [fallback.op for fallback in profile.fallbacks]


def test_an_unknown_op_runs_between_kernels():
    profile = check(lambda x: torch.linalg.qr(x * 2).R + 1, (torch.randn(3, 9),), strict=False)
    assert [op.split(".")[1] for op in ops_of(profile)] == ["linalg_qr"]
    assert len(profile.launches) == 2


def test_strict_names_the_op_and_the_reason():
    with pytest.raises(Exception, match=r"aten\.igamma\.default: it has no translation"):
        compiled(torch.igamma)(torch.rand(3), torch.rand(3))


def test_custom_ops_run_in_order_and_get_the_traced_strides():
    def fn(x):
        return transposed_copy(transposed_copy(x + 1, 1) * 2, 2).view(-1)

    x = torch.randn(3, 4)
    seen.clear()
    torch.testing.assert_close(compiled(fn, strict=False)(x), ((x + 1) * 2).view(-1))
    assert seen == [1, 2]


def test_an_ops_exception_arrives_unchanged():
    fn = compiled(lambda x: transposed_copy(x.log(), 0) + 1, strict=False)
    with pytest.raises(KeyError, match="a NaN"):
        fn(-torch.ones(2, 2))


def test_a_custom_op_may_mutate():
    def fn(x):
        before = x + 1
        double_in_place(x)
        return before * x

    check(fn, (torch.randn(5),), strict=False, exact=True)


def test_unknown_types_stay_in_pytorch_while_the_rest_fuses():
    def fn(x, z):
        z.mul_(2)
        return (x.exp().to(torch.uint16) * z).float() + 1

    profile = check(fn, (torch.randn(8), torch.arange(8).to(torch.uint16)), strict=False)
    assert len(profile.launches) == 2
    assert any("uint16" in fallback.reason for fallback in profile.fallbacks)


def test_a_lazily_negated_input_keeps_its_sign():
    x = torch.randn(6, dtype=torch.complex64).conj().imag
    check(lambda x: x * 2 + 1, (x,), strict=False, exact=True)


def test_a_view_in_pytorch_of_a_mutated_input():
    def fn(x):
        before = x.view(torch.uint32).clone()
        x.add_(1)
        return before

    check(fn, (torch.randn(4, 2),), strict=False, exact=True)


def test_an_unknown_op_in_a_branch_falls_back_alone():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: torch.linalg.det(x) + x, torch.cos, (x * 2,))

    profile = check(fn, (-torch.eye(2),), (torch.eye(2),), strict=False)
    assert [op.split(".")[1] for op in ops_of(profile)] == ["_linalg_det"]


def test_a_device_with_no_plugin():
    y = compiled(lambda x: x.sin() + 1, strict=False)(torch.empty(3, device="meta"))
    assert y.is_meta


@pytest.mark.cpu
def test_a_pool_that_eager_sums_in_16_bits_keeps_eagers_roundings():
    x = torch.randn(2, 9, 9, 9).bfloat16()
    check(lambda x: F.adaptive_avg_pool3d(x, 2), (x,), exact=True, strict=False)
