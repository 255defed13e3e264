"""scaled_dot_product_attention: eager's results and gradients from generated kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import check, check_each, compiled, expressions, leaf

import crossfuse

pytestmark = pytest.mark.cpu
GENERATED = {"products": "generated"}
# Two correct kernels differ by the roundings of their weights.
TOLERANCES = {
    torch.float64: {"rtol": 1e-10, "atol": 1e-10},
    torch.float32: {"rtol": 1e-4, "atol": 1e-5},
    torch.float16: {"rtol": 4e-3, "atol": 4e-3},
    torch.bfloat16: {"rtol": 3e-2, "atol": 3e-2},
}
FLOAT32 = TOLERANCES[torch.float32] | GENERATED
flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def attend(parameters, text):
    return expressions(parameters, text.replace("sdpa", "F.scaled_dot_product_attention"))


def all_generated(profile):
    return bool(profile.products) and all(x.generated for x in profile.products)


def operands(queries=37, keys=45, width=16, dtype=torch.float32, heads=4, shared=4):
    shapes = (heads, queries), (shared, keys), (shared, keys)
    return [leaf(2, *shape, width, dtype=dtype) for shape in shapes]


def with_masked_rows(*shape):
    keep = torch.rand(shape) < 0.7
    keep[..., 1::5, :] = False
    return keep


def test_every_form():
    table = attend(
        "q, k, v, keep, bias",
        """sdpa(q, k, v); sdpa(q, k, v, is_causal=True, scale=0.3); sdpa(q, k, v, keep)
        sdpa(k, q, q, is_causal=True); sdpa(q, k, v, bias, scale=-1); sdpa(q, k, v, keep[0, 0])
        sdpa(q, k, v, keep[:, :, :1]); sdpa(q[:, :, :1], k, v); sdpa(q[0], k[0], v[0])
        sdpa(q, k[:, :2], v[:, :2], bias, enable_gqa=True); sdpa(q, k[:1], v[:1])
        sdpa(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True); sdpa(q, k, v[..., :5], keep)
        sdpa(q.transpose(1, 2).contiguous().transpose(1, 2), k, v); sdpa(q[:0], k[:0], v[:0])
        sdpa(q, k[:, :, :0], v[:, :, :0]); sdpa(q[:, :, :0], k, v)
        sdpa(q, k, v, torch.where(keep, 0, torch.finfo(q.dtype).min))""",
    )
    args = [x.detach() for x in operands()]
    args += [with_masked_rows(2, 1, 37, 45), torch.randn(1, 4, 37, 45)]
    assert all_generated(check_each(table, args, **FLOAT32))


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        torch.bfloat16,
        *(pytest.param(x, marks=pytest.mark.full) for x in (torch.float64, torch.float16)),
    ],
    ids=str,
)
def test_gradients(dtype):
    def fn(q, k, v, keep):
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return F.scaled_dot_product_attention(causal, k, v, keep, enable_gqa=True)

    args = *operands(dtype=dtype, shared=2), with_masked_rows(2, 1, 37, 45)
    assert all_generated(check(fn, args, **TOLERANCES[dtype], **GENERATED))


def test_a_mask_gets_its_gradient():
    args = *operands(), leaf(1, 4, 37, 45)
    assert all_generated(check(F.scaled_dot_product_attention, args, **FLOAT32))


def test_sizes_may_change():
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    calls = operands(9, 70, 12, heads=6, shared=3), operands(66, 5, 24, heads=8, shared=4)
    assert all_generated(check(fn, *calls, dynamic=True, **FLOAT32))


def test_the_log_sum_exp_is_eagers():
    mask = torch.where(with_masked_rows(37, 45), 0, -math.inf)
    args = [x.detach() for x in operands()]
    check(lambda *args: flash(*args[:3], attn_mask=args[3]), (*args, mask), **FLOAT32)


def test_a_nan_reaches_what_it_reaches_in_eager():
    q, k, v = (x.detach() for x in operands())
    keep = torch.ones(37, 45, dtype=torch.bool)
    keep[:, 20:] = False
    q[0, 0, 3, 0] = k[0, 1, 40, 0] = v[0, 2, 41, 5] = k[1, 0, 2, 1] = math.nan
    v[1, 1, 4, 2] = v[1, 2, 44, 3] = math.inf
    check(F.scaled_dot_product_attention, (q, k, v, keep), **FLOAT32)


def test_explain_says_who_computes_attention():
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v), flash(q, k, v, is_causal=True, scale=-1.0)[
            0
        ]

    args = [x.detach() for x in operands()]
    report = str(crossfuse.explain(fn, *args, options={"device": "cpu:0"}))
    assert "for_cpu.default of float32 [37, 16] x [16, 45]: generated" in report
    assert "PyTorch's library, since it is causal, and the scale" in report
    profile = check(fn, args, products="library", exact=True)
    assert not profile.launches


def test_either_direction_may_be_pytorchs():
    def fn(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep)

    q, k, v, keep = *operands(), with_masked_rows(37, 45)
    mask, gradient = torch.where(keep, 0, -math.inf), torch.randn_like(q)
    with torch.no_grad():
        results = compiled(lambda *x: flash(*x, attn_mask=mask), **GENERATED)(q, k, v)
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        got = backward(gradient, q, k, v, *results, 0.0, False, attn_mask=mask)
    want = torch.autograd.grad(fn(q, k, v, keep), (q, k, v), gradient)
    torch.testing.assert_close(got, want, **TOLERANCES[torch.float32])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: flash(x, x, x, 0.5),
        lambda x: flash(x, x, x[..., :3]),
        lambda x: flash(x.int(), x.int(), x.int()),
        lambda x: flash(x, x, x, attn_mask=x[0]),
    ],
)
def test_what_eager_refuses_is_refused(fn):
    x = torch.randn(2, 2, 4, 4)
    with pytest.raises(RuntimeError):
        fn(x)
    with pytest.raises(RuntimeError):
        compiled(fn, strict=False, **GENERATED)(x)


@torch.no_grad()
def test_an_encoder_layer_in_evaluation_is_no_fallback():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True).eval()

    def fn(x, padding):
        causal = torch.ones(20, 20, dtype=torch.bool).triu(1)
        return layer(x, src_key_padding_mask=padding), layer(x, causal, is_causal=True)

    x = torch.randn(20, 3, 16).transpose(0, 1)
    padding = torch.arange(20) >= torch.tensor([[20], [7], [0]])
    assert all_generated(check(fn, (x, padding), **FLOAT32))
