"""The special functions against eager, and against mpmath where eager is the less exact."""

import math

import mpmath
import pytest
import torch
from harness import DEVICE, check_each, compiled, expressions

EDGES = [
    -math.inf,
    -40,
    -7,
    -2.5,
    -1,
    -0.5,
    -0.0,
    0,
    1e-30,
    0.5,
    1,
    2,
    5,
    8,
    80,
    math.inf,
    math.nan,
]
NAMES = """erfinv erfcx ndtri log_ndtr digamma i0 i0e i1 i1e airy_ai bessel_j0 bessel_j1 bessel_y0
    bessel_y1 modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
    scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0""".split()
EXACT = {
    "erfinv": mpmath.erfinv,
    "erfcx": lambda x: mpmath.exp(x * x) * mpmath.erfc(x),
    "log_ndtr": lambda x: mpmath.log(mpmath.ncdf(x)),
    "digamma": mpmath.digamma,
    "i0": lambda x: mpmath.besseli(0, x),
    "i1": lambda x: mpmath.besseli(1, x),
    "airy_ai": mpmath.airyai,
    "bessel_j0": mpmath.j0,
    "bessel_j1": mpmath.j1,
    "bessel_y0": lambda x: mpmath.bessely(0, x),
    "bessel_y1": lambda x: mpmath.bessely(1, x),
    "modified_bessel_k0": lambda x: mpmath.besselk(0, x),
    "modified_bessel_k1": lambda x: mpmath.besselk(1, x),
}


def arguments(dtype):
    spread = [torch.tensor(EDGES), torch.rand(100), torch.rand(50) - 1, torch.randn(200) * 6]
    return torch.cat(spread).to(dtype)


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [(DEVICE, torch.float32, 3e-5), ("reference", torch.float64, 1e-6)],
)
def test_each_function_is_eagers(device, dtype, tolerance):
    table = {name: getattr(torch.special, name) for name in NAMES}
    table |= expressions(
        "x",
        """x.abs().polygamma(1); (x.clamp(-9, 9) + 0.25).round(decimals=1).polygamma(1)
        x.polygamma(2); x.polygamma(5); torch.special.zeta(x, 1.5); torch.special.zeta(3, x)
        torch.special.zeta(2.5, x); torch.special.ndtri((-x.abs()).exp()); x.angle()""",
    )
    check_each(table, (arguments(dtype),), device=device, rtol=tolerance, atol=tolerance / 5)


@pytest.mark.cpu
def test_float64_has_its_digits():
    x = torch.cat([torch.rand(6), 1 - torch.rand(3) / 1e9, torch.rand(12) * 12]).double()
    run = compiled(lambda x: [getattr(torch.special, f)(x) for f in EXACT], device="reference")
    with mpmath.workdps(30):
        for (name, exact), got in zip(EXACT.items(), run(x), strict=True):
            inside = x < (1 if name == "erfinv" else math.inf)
            want = [float(exact(mpmath.mpf(y))) for y in x[inside].tolist()]
            expected = torch.tensor(want, dtype=torch.float64)
            torch.testing.assert_close(got[inside], expected, rtol=1e-14, atol=2e-15, msg=name)


def test_gradients_and_promotion():
    table = expressions(
        "x, i", "x.lgamma(); x.digamma(); (x / 9).erfinv(); x.i0(); i.digamma(); x.bfloat16().i0()"
    )
    x = (torch.rand(40) * 5 + 0.1).requires_grad_()
    check_each(table, (x, torch.arange(-2, 5)), device="reference", rtol=2e-2, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_ops_on_bits_are_exact(dtype):
    limits = torch.finfo(dtype)
    x = torch.tensor([*EDGES, limits.max, limits.tiny, -limits.tiny / 4], dtype=dtype)
    table = expressions("x", "x.frexp(); x[:, None].nextafter(x)")
    check_each(table, (x,), exact=True, device=DEVICE if dtype == torch.float32 else "reference")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64], ids=str)
def test_divisors_even_in_the_longest_runs(dtype):
    top, pell = torch.iinfo(dtype).max, [0, 1]
    while 2 * pell[-1] + pell[-2] <= top:
        pell.append(2 * pell[-1] + pell[-2])
    x = torch.tensor([0, 1, 12, -18, 90, top, -top, *pell[-2:], pell[-1] - pell[-2]]).to(dtype)
    table = expressions("x", "x[:, None].gcd(x); x[:5, None].lcm(x[:5])")
    check_each(table, (x,), exact=True, device=DEVICE if dtype == torch.int16 else "reference")
