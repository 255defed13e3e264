"""Matrix products: eager's results from generated kernels, and who is chosen to compute them."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, TENSORS, check, check_each, compiled, expressions, leaf
from torch._higher_order_ops.out_dtype import out_dtype

import crossfuse

pytestmark = pytest.mark.skipif(TENSORS != "cpu", reason="the roundings are the CPU library's")
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
GENERATED = {"products": "generated"}


def whole(*shape, dtype=torch.float32, limit=15):
    """Their sums are exact in f32 and not in 16 bits, so each rounding shows."""
    return torch.randint(-limit, limit + 1, shape).to(dtype)


def all_generated(profile):
    return bool(profile.products) and all(x.generated for x in profile.products)


FORMS = """
    a[0] @ b[0]; a[0].T @ c; b[0].T @ a[1].T; a @ b; a @ b[0]; a[0] @ b; a[:, ::2, 1:] @ b[:, 1:]
    a[0] @ b[0, :, 1]; a[0, 0] @ b[0]; a[0, 1] @ b[0, :, 2]; torch.vdot(a[0, 0], a[1, 1])
    a[0, :1].expand(5, -1) @ b[0]; a[:, None] @ b; F.linear(a, b[0].T, c[0])
    F.linear(a.transpose(0, 1), b[0].T, c[0]); torch.einsum("bmk,bkn->mn", a, b)
    torch.einsum("bmk,bkn,mn->nb", a, b, c.sign()); torch.tensordot(a, b, ([0, 2], [0, 1]))
    torch.addmm(c, a[0], b[0]); torch.addmm(c[0], a[0], b[0], alpha=3, beta=-2)
    torch.addmm(c[0, 0], a[0], b[0], beta=0); torch.baddbmm(c[:, :1], a, b, alpha=-2)
    c.clone().addmm_(a[1], b[1]); a[0, :, :0] @ b[0, :0]; a[0, :0] @ b[0]; a[:0] @ b[:0]
    torch.addmm(-c * 0, a[0, :, :0], b[0, :0], beta=2)
"""


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.int64], ids=str)
def test_every_form_rounds_as_eager_does(dtype):
    table = expressions("a, b, c", FORMS)
    if dtype not in (torch.bfloat16, torch.float16):
        table |= expressions(
            "a, b, c",
            """torch.addbmm(c, a, b, beta=2, alpha=3)
            torch.addmv(c[:, 0], a[0], b[0, :, 0], alpha=2)""",
        )
    limit = 7 if dtype == torch.float16 else 15
    args = [whole(*s, dtype=dtype, limit=limit) for s in ((2, 19, 70), (2, 70, 21), (19, 21))]
    assert all_generated(check_each(table, args, rtol=0, atol=0, **GENERATED))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_bias_is_added_before_the_rounding_only_where_eager_adds_it(dtype):
    table = expressions(
        "a, b, c",
        """torch.addmm(c, a, b); a @ b + c; torch.addmm(c, a, b, alpha=1 + 2**-10, beta=0.75)
        torch.addmv(c[:, 0], a, b[:, 0]); torch.addbmm(c, a.expand(3, -1, -1), b.expand(3, -1, -1))
        """,
    )
    a, b, c = whole(33, 300, dtype=dtype), whole(300, 40, dtype=dtype), whole(33, 40, dtype=dtype)
    assert not torch.equal(torch.addmm(c, a, b), a @ b + c)
    profile = check_each(table, (a, b, c), exact=True, **GENERATED)
    assert [x.generated for x in profile.products] == [True] * 3 + [False] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_a_factor_of_zero_hides_a_nan_where_it_does_in_eager(dtype):
    table = expressions(
        "x, nan",
        """torch.addmm(nan, x, x, beta=0); torch.addmm(nan, x, x, beta=1e-60); x @ nan
        torch.baddbmm(nan, x[None], x[None], beta=0); torch.addmm(x, nan, x, alpha=0)
        torch.baddbmm(x, nan[None], x[None], alpha=0)
        torch.addmm(x, x[:, :0], x[:0], alpha=math.nan)""",
    )
    x = whole(3, 3, dtype=dtype)
    check_each(table, (x, torch.full_like(x, math.nan)), rtol=0, atol=0, **GENERATED)


def test_products_of_bytes_do_not_saturate():
    def fn(a, b):
        return (
            torch._int_mm(a, b),
            torch._int_mm(b.T, b),
            out_dtype(torch.ops.aten.mm.default, torch.int32, a.to(torch.uint8), b),
            out_dtype(torch.ops.aten.mm.default, torch.float32, a.bfloat16(), b.bfloat16()),
        )

    ends = torch.tensor([-128, -128, -1, 127], dtype=torch.int8)
    a, b = ends[torch.randint(4, (24, 136))], ends[torch.randint(4, (136, 40))]
    assert all_generated(check(fn, (a, b), exact=True, **GENERATED))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients(dynamic):
    def fn(x, w, bias, v):
        hidden = F.linear(x, w, bias).tanh()
        scores = torch.baddbmm(bias[:1], hidden, hidden.mT, alpha=0.5, beta=2)
        return torch.einsum("bij,bjk->bik", scores, x) @ v, torch.addmv(bias, w, v).dot(bias)

    def call(batch, rows, k, n):
        return [leaf(*s, dtype=torch.float64) for s in ((batch, rows, k), (n, k), (n,), (k,))]

    calls = [call(2, 9, 33, 20), call(3, 70, 5, 17)][: 1 + dynamic]
    assert all_generated(check(fn, *calls, dynamic=dynamic, **GENERATED))


def test_a_weight_may_change_through_data_between_calls():
    layer = torch.nn.Linear(96, 80).requires_grad_(False)
    subject = compiled(layer, **GENERATED)
    for x in (whole(1, 96), whole(200, 96)):
        for change in ("copy", "copy", "replace"):
            if change == "copy":
                layer.weight.data.copy_(whole(80, 96))
            else:
                layer.weight.data = whole(80, 96)
            layer.bias.data.copy_(whole(80))
            assert torch.equal(subject(x), layer(x))


def test_the_cpu_generates_a_layer_of_few_rows_unasked():
    def fn(x, gate, up, down, bias):
        return x + F.linear(F.linear(x, gate).relu() * F.linear(x, up), down, bias)

    args = [whole(*s, limit=3) for s in ((4, 64), (96, 64), (96, 64), (64, 96), (64,))]
    profile = check(fn, args, rtol=0, atol=0, device="cpu:0")
    assert all_generated(profile)
    assert [x.bytes_written for x in profile.launches] == [4 * 96 * 4, 4 * 64 * 4]


def test_the_option_check_judges_products():
    x, w = torch.randn(20, 300).bfloat16(), torch.randn(50, 300).bfloat16()
    got = compiled(lambda x, w: F.linear(x, w).tanh(), check=True, **GENERATED)(x, w)
    torch.testing.assert_close(got, F.linear(x, w).tanh())


def test_views_around_a_product_are_not_stored():
    def scores(x):
        q, k = x.view(2, 24, 2, 3, 16).permute(2, 0, 3, 1, 4)
        return (q @ k.mT).relu()

    profile = check(scores, (whole(2, 24, 96),), rtol=0, atol=0, **GENERATED)
    assert [x.bytes_written for x in profile.launches] == [2 * 3 * 24 * 24 * 4]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.bool() @ x.bool(),
        lambda x: torch.addmm(x, x, x, alpha=1e60),
        lambda x: torch.addmm(x.char(), x.char(), x.char(), beta=300),
        lambda x: torch.mm(x.half(), x.half(), out_dtype=torch.float32),
    ],
)
def test_what_eager_refuses_is_refused(fn):
    x = whole(4, 4)
    with pytest.raises((RuntimeError, TypeError)) as eagers:
        fn(x)
    with pytest.raises(type(eagers.value)):
        compiled(fn, strict=False, **GENERATED)(x)


def test_explain_says_who_computes_each_product_and_why():
    def fn(x, w):
        return F.linear(x, w).relu(), torch.addmm(x[:, :5], x, w.T, alpha=0)

    x, w = whole(3, 8), whole(5, 8)
    report = str(crossfuse.explain(fn, x, w, options={"device": DEVICE, **GENERATED}))
    assert "aten.mm.default of float32 [3, 8] x [8, 5]: generated, since the option" in report
    assert "[8, 5]: PyTorch's library, since alpha is zero or not finite" in report
    profile = check(fn, (x, w), products="library")
    assert [x.generated for x in profile.products] == [False, False]
    with pytest.raises(Exception, match='products is "auto", "generated" or "library"'):
        compiled(fn, products="fast")(x, w)


def test_a_lowered_float32_precision_keeps_the_library():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        profile = check(lambda x: x @ x, (whole(8, 8),), device="cpu:0")
    finally:
        torch.set_float32_matmul_precision(before)
    assert [(x.generated, "precision" in x.reason) for x in profile.products] == [(False, True)]
