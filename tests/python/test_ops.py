"""Every translation against eager. The reference interpreter checks the translation alone."""

import itertools
import math

import pytest
import torch
from harness import DEVICE, check, check_each, compiled, expressions

SPECIAL = [-math.inf, -10, -math.pi, -1, -0.5, -0.0, 0, 0.5, 1, 2.5, 10, math.inf, math.nan]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
# Tracing takes most of the time, so the device gets one type and the reference gets the others.
EACH_FLOAT = [(DEVICE, torch.float32), *(("reference", dtype) for dtype in FLOATS[1:])]
EACH_DEVICE = pytest.mark.parametrize("device", [DEVICE, "reference"])


def whole_numbers(*shape, dtype=torch.float32):
    """Not 0, and small enough that sums of them are exact in any order."""
    return (torch.randint(1, 9, shape) * (torch.randint(0, 2, shape) * 2 - 1)).to(dtype)


@pytest.mark.parametrize(("device", "dtype"), EACH_FLOAT)
def test_unary_ops_on_special_values(device, dtype):
    names = """neg abs sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan
        sinh cosh tanh asinh acosh atanh erf erfc lgamma floor ceil trunc round frac reciprocal relu
        sigmoid sign signbit isnan isinf logical_not nan_to_num"""
    table = {name: getattr(torch, name) for name in names.split()}
    table |= expressions("x", "F.silu(x); F.softplus(x); F.leaky_relu(x, 0.3); F.hardtanh(x)")
    check_each(table, (torch.tensor(SPECIAL).to(dtype),), device=device)


@pytest.mark.parametrize(("device", "dtype"), EACH_FLOAT)
def test_scalars_round_as_in_eager(device, dtype):
    table = expressions(
        "x, y, s",
        """x + 0.3; 0.3 - x; x * 0.3; x / 0.3; 0.3 / x; x // 0.3; x % 0.3; x == 0.3; x > 0.3; x * s
        s * x; x / s; x + s; x < s; x ** 2; x.round(decimals=1); x ** 3; x ** -2; x ** -1
        x.clamp(-0.3, 0.3); x // y; x % y; x.fmod(y); torch.div(x, y, rounding_mode="trunc")
        x.copysign(y); x.fmax(y); x.masked_fill(y > 0, 0.3); torch.where(x > y, x, 0.3)
        x * y + x""",
    )
    x, y = torch.randn(2, 8, 32).to(dtype)
    x[0, 0] = 0.3
    check_each(table, (x, y, torch.tensor(0.3)), device=device, exact=True)


@pytest.mark.parametrize(("device", "dtype"), EACH_FLOAT[::3])
def test_composite_pointwise_ops(device, dtype):
    table = expressions(
        "x, y",
        """F.gelu(x); F.gelu(x, approximate="tanh"); F.elu(x); F.mish(x); F.hardswish(x); F.glu(x)
        x.lerp(y, 0.3); x.lerp(y, y); x.add(y, alpha=0.3); x.sub(y, alpha=3); x.atan2(y); x.hypot(y)
        x.abs() ** y; 2 ** x; x.abs() ** 1.7; x.addcmul(x, y); x.logaddexp(y); F.mse_loss(x, y)
        x.ldexp(y.int())""",
    )
    check_each(table, tuple(torch.randn(2, 8, 32).to(dtype)), device=device)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [(DEVICE, torch.int8), *(("reference", t) for t in (torch.uint8, torch.int32, torch.int64))],
)
def test_integers_wrap_and_divide_as_in_eager(device, dtype):
    table = expressions(
        "a, b",
        """a * b * 50; (a * 100).abs(); -a; a - b; a + 300; a // b; a % b; a.fmod(b); a / b; a // 3
        torch.div(a, b, rounding_mode="trunc"); a & b; a | 3; a ^ b; ~a; a << b; a >> b; a >> 1
        a ** 3; a.sign(); a.clamp(1, 5); a.maximum(b); a < 300; a == -1; a > 2.5; a * 1.5; a.sum(0)
        a.cumsum(1); a.prod(0); a.argmax(1); a.bool(); a.floor()""",
    )
    a, b = whole_numbers(2, 6, 35, dtype=dtype)
    check_each(table, (a, b), device=device, exact=True)


@EACH_DEVICE
def test_bools(device):
    table = expressions(
        "a, b",
        """a + b; a * b; a & b; a ^ b; ~a; a.logical_or(b); a < b; a == 1; a + 1; a * 0.5; a.sum()
        a.any(1); a.all(0); a.any(); a.amax(1); a[:0].any(0); a[:0].all(0); a.cumsum(1)""",
    )
    check_each(table, tuple(torch.rand(2, 5, 19) < 0.5), device=device, exact=True)


def test_mixed_types_promote():
    table = expressions(
        "a, b", "a + b; a * b; a / b; a < b; a.maximum(b); torch.where(a > 0, a, b)"
    )
    types = [torch.int8, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    pairs = list(itertools.pairwise(types))
    calls = [(whole_numbers(9, dtype=a), whole_numbers(4, 9, dtype=b)) for a, b in pairs]
    calls += [(whole_numbers(9, dtype=a), whole_numbers(1, dtype=b)[0]) for a, b in pairs[1:]]
    check_each(table, *calls, device="reference", exact=True)


@pytest.mark.parametrize(("device", "dtype"), EACH_FLOAT[::3])
def test_reductions(device, dtype):
    table = expressions(
        "x",
        """x.sum(); x.sum((0, 2), keepdim=True); x.sum(1, dtype=torch.float64); x.mean(-1)
        x.amax(1); x.min(); tuple(x.max(2)); x.argmin(); x.argmax(0, keepdim=True); x.var(0)
        x.std((1, 2)); torch.var_mean(x, 1, correction=0); x.norm(); x.norm(p=1, dim=1)
        x.logsumexp(2); x.cumsum(2); x[:3].prod(0); x.softmax(1); x.log_softmax(0)
        F.layer_norm(x, (17,), x[0, 0], x[1, 1]); F.rms_norm(x, (17,)); F.group_norm(x, 2)
        F.batch_norm(x, x[0, :, 0], x[1, :, 0].abs()); x[:, :0].mean(1); x[:, :0].softmax(1)
        x[0, 0, 0].softmax(0); x[0, 0, 0].sum(0); x[0, 0, 0].argmax(); x.count_nonzero(1)""",
    )
    tolerance = {"rtol": 1.6e-2, "atol": 1e-2} if dtype == torch.bfloat16 else {}
    check_each(table, (whole_numbers(5, 6, 17, dtype=dtype),), device=device, **tolerance)


@EACH_DEVICE
def test_views_and_rearrangements(device):
    table = expressions(
        "x",
        """x.view(-1, 4) * 2; x.permute(2, 0, 1).reshape(8, -1); x[1:, ::2, -3:] + 1; x[:, -1] * 2
        x[:, 9:] * 2; (x * 2).mT; (x * 3)[1, 2:]; x[0].expand(3, 6, 8) + 1; x.diagonal(1, 2, 0) * 2
        x.unfold(2, 3, 2) * 2; x.flip(0, 2); x.roll((1, -9), (0, 2)); x.roll(5)
        x.repeat(2, 1, 1, 2); torch.cat(x.split([1, 5], 1)[::-1], 1); torch.stack(x.unbind(1))
        F.pad(x, (-1, 2, 3, -2), value=7); F.pad(x, (2, 1), mode="reflect"); x.tril(1); x.triu(-2)
        x.view(torch.int32) >> 23; x.slice_scatter(x[:, :2], 1, 1, 6, 3)
        x.select_scatter(x[:, 0], 1, -1); x[0].diag_embed()
        x.diagonal_scatter(x[0, :, :3], -1, 0, 2); (x + 1).as_strided((3, 3), (7, 2), 4)
        x.as_strided((5, 2), (3, 1)) + 1; x.mT.neg().as_strided((3, 5), (5, 1), 7)
        x.as_strided((0, 3), (3, 1)) + 1
        F.pixel_shuffle(x, 2); x.as_strided_scatter(x[0, :2, :2], (2, 2), (9, 2), 3)
        F.interpolate(x, scale_factor=2.0)""",
    )
    check_each(table, (torch.randn(4, 6, 8),), device=device, exact=True)


@EACH_DEVICE
def test_indexing(device):
    table = expressions(
        "x, i, j",
        """x[i]; x[:, i - 2]; x[i, :, i]; x[:, i[:, None], i]; x.index_select(2, i.int()); x.take(j)
        F.embedding(j, x[0]); x.gather(1, j); x.scatter(2, j, 3.0); x.scatter_add(0, j, x)
        x.scatter_reduce(1, j, x, "amax", include_self=False); x.scatter_reduce(1, j, x, "mean")
        x.index_add(1, j[0, 0], x[:, :5], alpha=2); x.index_copy(2, i, x[..., :3])
        x.index_fill(0, i - 2, 9); x.index_put((i,), x[0])
        x.index_put((j[0], j[1]), x[0, 0], accumulate=True); aten.index_put(x, [None, i], x[:, :1])
        x.index_put((x > 0,), x[0, 0, 0])""",
    )
    args = whole_numbers(4, 6, 8), torch.tensor([3, 0, 1]), torch.randint(0, 4, (3, 2, 5))
    check_each(table, args, device=device, exact=True)


@EACH_DEVICE
def test_creation(device):
    table = expressions(
        "x",
        """torch.arange(7, HERE) + 1; torch.arange(9, -4, -3, dtype=torch.int16, HERE)
        torch.arange(0.1, 2, 0.3, HERE); torch.full((2, 3), 0.3, dtype=torch.float16, HERE)
        torch.ones_like(x.t()); x.new_zeros(0, 2); torch.eye(3, 4, HERE)
        torch.linspace(0, 1, 9, HERE); x * torch.tensor([1.0, 2.0, 3.0], HERE)
        x.clone().fill_(2)""".replace("HERE", "device=x.device"),
    )
    check_each(table, (torch.randn(4, 3),), device=device)


@EACH_DEVICE
def test_pooling_and_its_gradients(device):
    table = expressions(
        "x",
        """F.max_pool2d(x, 3, 2, 1, return_indices=True)
        F.max_pool2d(x, 2, 3, 0, 2, ceil_mode=True); F.avg_pool2d(x, 2)
        F.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True, count_include_pad=False)
        F.max_pool2d(x.mT, (2, 3), (1, 2), (1, 0), (2, 1)); F.max_pool1d(x[0], 3)
        F.avg_pool3d(x, 2, 1, 1); F.adaptive_avg_pool2d(x, 1)""",
    )
    check_each(table, (torch.randn(2, 3, 9, 8, requires_grad=True),), device=device)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_casts_on_every_code_and_tie(dtype):
    def fn(x, codes):
        return (x * 1).to(dtype).t().view(torch.uint8), x.to(dtype).float(), codes.float() * 1

    halves = torch.arange(2**16, dtype=torch.int32).short().view(torch.float16).float()
    x = halves[~halves.isnan()].view(2, -1) * torch.tensor([[1.0], [1.0000001]])
    profile = check(fn, (x, torch.arange(256).byte().view(dtype).view(16, 16).t()), exact=True)
    assert len(profile.launches) <= 2


def test_foreach_ops():
    table = expressions(
        "xs, ys",
        """torch._foreach_add(xs, ys, alpha=2); torch._foreach_mul(xs, [2.0, 3.0])
        torch._foreach_neg(xs); torch._foreach_addcdiv(xs, xs, ys, 0.5)
        torch._foreach_lerp(xs, ys, 0.1); torch._foreach_norm(xs); torch._foreach_div(xs, ys[0][0])
        torch._foreach_pow(0.9, xs); torch._foreach_maximum(xs, ys)""",
    )
    check_each(table, tuple([torch.randn(7), torch.randn(3, 5)] for _ in range(2)))


def test_results_have_eagers_strides():
    table = expressions(
        "t, c",
        """t + c; c + t; t.copysign(c); t // c; t.lerp(c, 0.5); t.masked_fill(c > 0, 1); t.double()
        t.clone(); t.contiguous(); torch.where(c > 0, t, c); F.softplus(t); t.softmax(0); t.flip(0)
        2 ** t; t.logaddexp(c); t.xlogy(c); t.addcmul(c, c); t.heaviside(c); t.clamp(max=c)
        t.tril()""",
    )
    check_each(table, (torch.randn(9, 4, 7).permute(1, 2, 0), torch.randn(4, 7, 9)))


@pytest.mark.cpu
def test_results_that_pytorch_traces_with_other_strides():
    table = expressions(
        "x, i",
        """x.roll(1, 2); x.roll((1, 2), (0, 3)); F.channel_shuffle(x, 2); F.logsigmoid(x); 2 ** x
        F.adaptive_avg_pool2d(x, (4, 5)); x.logical_and(x[:, :1].contiguous()); x.flatten()[i]
        x[:, :1].heaviside(x); x[:, :1].logaddexp(x); x[:, :1].div(x, rounding_mode="floor")
        F.nll_loss(x, i[:, 0].mT % 4, reduction="none"); (x > 0).float().bernoulli()
        F.batch_norm(x[0].permute(1, 0, 2), None, None, training=True)""",
    )
    x, i = torch.randn(2, 4, 6, 6), torch.randint(288, (2, 4, 6, 6))
    check_each(table, [t.to(memory_format=torch.channels_last) for t in (x, i)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [2, 40000], ids=["few rows", "many rows"])
def test_16_bit_scatters_add_in_float32(dtype, rows):
    table = expressions(
        "x, i, u",
        """x.index_add(0, i, u); x.scatter_add(0, i[:, None].expand_as(u), u)
        x.scatter_reduce(0, i[:, None].expand_as(u), u, "mean", include_self=False)
        x.index_put((i,), u, accumulate=True); x.index_add_(0, i, u)""",
    )
    x, i, u = (
        torch.ones(rows, 32).to(dtype),
        torch.randint(2, (5000,)),
        torch.rand(5000, 32).to(dtype),
    )
    for fn in table.values():
        got = compiled(fn)(x.clone(), i, u)
        torch.testing.assert_close(got, fn(x.float(), i, u.float()).to(dtype), rtol=0.01, atol=0)


@pytest.mark.parametrize("tensor_value", [False, True])
def test_ops_that_dynamo_splits_do_not_overflow(tensor_value):
    def fn(v, w, m, g, value):
        v.addcmul_(g, g, value=value)
        w.addcdiv_(g, g.new_full((), 1e-3), value=value)
        torch._foreach_lerp_([m], [g * 60], torch.as_tensor(0.25))
        return torch.addcdiv(v, g, torch.full_like(g, 1e-3), value=value)

    g = torch.tensor([300.0, 1000, 10, 1]).half()
    states = g * 0, g * 0, g * -60
    values = [torch.tensor(1e-3)] if tensor_value else [1e-3, 2e-3, 3e-3]
    check(fn, *[(*states, g, value) for value in values], dynamic=None)


def test_an_integer_alpha_in_a_tensor_stays_exact():
    x = torch.tensor([2**40 + 1, 3])
    check(lambda x, y, alpha: x.add_(y, alpha=alpha), (x, x + 2, torch.tensor(3)), exact=True)


@pytest.mark.cpu
def test_a_variance_whose_sum_of_squares_overflows():
    def fn(x):
        return x.var(), x.view(2, -1).var(1), (x * 1e13).std(), torch.var_mean(x)[0]

    check(fn, (torch.randn(100_000) * 1e17,), rtol=1e-4, atol=0)


@pytest.mark.cpu
def test_interpolation_where_eagers_kernels_take_shortcuts():
    table = expressions(
        "x",
        """F.interpolate(x, scale_factor=2.05); F.interpolate(x, scale_factor=(1.1, 1.5))
        F.interpolate(x, scale_factor=(1.1, 1.5), mode="bilinear")
        F.adaptive_avg_pool2d(x.detach(), (0, 2))
        F.interpolate(x, scale_factor=1.7, mode="bilinear"); F.interpolate(x, (5, 20))""",
    )
    check_each(table, (torch.randn(1, 2, 7, 9, requires_grad=True),), strict=False)
