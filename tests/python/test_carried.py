"""Complex numbers and float8, which a graph carries as pairs of floats and as bytes."""

import numpy as np
import pytest
import torch
from harness import DEVICE, agree, check, check_each, expressions, leaf

import crossfuse

E4M3 = torch.float8_e4m3fn


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def rotate(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[: x.shape[1], None]).flatten(-2).type_as(x)


def test_a_rotary_embedding_is_one_kernel_for_any_length():
    turns = torch.polar(torch.ones(16, 8), torch.randn(16, 8))
    calls = [(torch.randn(2, n, 3, 16).bfloat16(), turns) for n in (5, 9)]
    assert len(check(rotate, *calls, dynamic=True).launches) == 1


def test_gradients_through_complex_numbers():
    def fn(x, angles, z):
        turned = rotate(x, torch.polar(angles.abs(), angles))
        return turned, (z.conj() * z[0]).exp().sum(0), z.abs()

    check(fn, (leaf(2, 5, 3, 8), leaf(6, 4), numbers(3, 4).requires_grad_()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("device", "dtype"), [(DEVICE, torch.complex64), ("reference", torch.complex128)]
)
def test_arithmetic(device, dtype):
    names = """neg sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin
        acos atan asinh acosh atanh reciprocal abs angle sgn sigmoid isnan isinf conj_physical"""
    table = expressions("z, w, x", ";".join(f"z.{name}()" for name in names.split()))
    table |= expressions(
        "z, w, x",
        """z + w; z.sub(w, alpha=2j); 1j - z; z * w; z * x; x * 2j; z / w; x / z; z ** 2; z ** -2
        z ** 0.5; z ** 0; z ** 1.5; z ** w; 2 ** z; z == w; z != 0; z.sum(); z.mean(0); z.cumsum(1)
        torch.complex(x, -x); z.real + z.imag; z.bool(); x.to(z.dtype); z.cdouble()
        z.conj() * w""",
    )
    z, w = numbers(2, 6, 8, dtype=dtype)
    z[0, :6] = torch.tensor([-2, 2, 0.5j, 1e-9 + 1e-9j, 30 - 2j, -3 - 1e-20j])
    w[1] = z[1]
    tolerance = 2e-5 if dtype == torch.complex64 else 1e-12
    check_each(table, (z, w, w.real.clone()), device=device, rtol=tolerance, atol=tolerance / 9)


@pytest.mark.cpu
def test_functions_overflow_only_where_eager_does_and_keep_its_infinities():
    names = "sqrt exp log sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh sigmoid"
    sizes = torch.tensor([0, 1e-30, 1e-5, 0.5, 2.5, 89, 100, 1e20, 3e38, torch.inf, torch.nan])
    z = torch.view_as_complex(torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2))

    def fn(z):
        return {name: torch.view_as_real(getattr(z, name)()) for name in names.split()}

    check(fn, (z,), rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("dtype", [torch.complex64, E4M3], ids=str)
def test_movement_keeps_bits_strides_and_sharing(dtype):
    table = expressions(
        "z, i",
        """z.t(); z[1:, ::2]; z[0].expand(2, -1); z.split(2, 1); torch.cat([z, z[:1]]); z[i]
        z.t().contiguous(); torch.stack([z, z], 1); z.index_select(1, i); z.repeat(2, 1)
        torch.where(i[:, None] > 0, z[:3], z[1:]); z.clone().t()[1]; torch.zeros_like(z)
        z.index_put([i], z[:3]); z.new_full((2,), 1.5); z.view(-1)[3]""",
    )
    z, i = numbers(4, 6), torch.tensor([2, 0, 3])
    check_each(table, (z if dtype.is_complex else z.real.to(dtype), i), exact=True)


def test_views_between_types_share_memory():
    def fn(x, z):
        made = z * z
        return torch.view_as_complex(x), z.imag, made, torch.view_as_real(made), z.conj()

    check(fn, (torch.randn(3, 2), numbers(5)), (torch.randn(3, 2), numbers(5).conj()), strict=False)


def test_results_may_be_written_to_and_inputs_updated():
    def fn(z, w):
        z[1:].mul_(w)
        return z * 2

    def scenario(wrap):
        z = numbers(4, 3)
        return wrap(fn)(z, numbers(3)).add_(1), z

    agree(scenario)


def test_pytorch_reads_an_updated_input_as_it_was():
    def fn(z):
        spectrum = torch.fft.fft(z[1:])
        z.mul_(2)
        return (spectrum * z[:1]).abs(), torch.fft.ifft(z)

    profile = check(fn, (numbers(3, 8),), strict=False)
    assert {fallback.op for fallback in profile.fallbacks} == {"aten._fft_c2c.default"}


def test_a_float8_cache_is_written_in_place():
    def fn(cache, at, row):
        cache[:, at] = (row * 2).to(cache.dtype)
        return cache[:, :4].float().sum(1)

    args = torch.randn(2, 4096, 8).to(E4M3), torch.tensor([3]), torch.randn(2, 1, 8)
    profile = check(fn, args, rtol=0, atol=0)
    assert sum(launch.bytes_written for launch in profile.launches) < 1000


def test_power_of_two_scales_on_every_code_and_tie():
    def fn(x, codes):
        return x.to(codes.dtype).view(torch.uint8) + 0, codes.float()

    x = torch.arange(2**16, dtype=torch.int32).short().view(torch.bfloat16).float()
    check(fn, (x, torch.arange(256).byte().view(torch.float8_e8m0fnu)), exact=True)


@pytest.mark.cpu
def test_a_saved_model_takes_and_gives_carriers(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.turns = torch.nn.Buffer(numbers(8, 4))
            self.codes = torch.nn.Buffer(torch.randn(8, 8).to(E4M3))
            self.mixing = numbers(4, 4)

        def forward(self, x, z):
            return rotate(x @ self.codes.float(), self.turns), (z * self.turns[0]) @ self.mixing

    model, x, z = Model(), torch.randn(2, 5, 3, 8), numbers(3, 4)
    crossfuse.save(torch.export.export(model, (x, z)), tmp_path / "model.xfm")
    results = crossfuse.load(tmp_path / "model.xfm")(x.numpy(), torch.view_as_real(z).numpy())
    turned, mixed = (torch.tensor(np.from_dlpack(y)) for y in results)
    torch.testing.assert_close((turned, torch.view_as_complex(mixed)), model(x, z))
