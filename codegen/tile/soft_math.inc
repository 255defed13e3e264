R"library(
// The math functions on xf_soft. Its 11 spare bits let plain series serve for f64 as well as f32.

XF_FUNCTION xf_soft xf_nan() { return {0, 0, 3, false}; }
XF_FUNCTION xf_soft xf_infinity(bool negative) { return {0, 0, 2, negative}; }
XF_FUNCTION xf_soft xf_pi() { return {0xc90fdaa22168c235u, 1, 1, false}; }
XF_FUNCTION xf_soft xf_ln2() { return {0xb17217f7d1cf79acu, -1, 1, false}; }
XF_FUNCTION xf_soft xf_ln2_rest() { return {0xd871319ff0342543u, -67, 1, true}; }
XF_FUNCTION xf_soft xf_log2_e() { return {0xb8aa3b295c17f0bcu, 0, 1, false}; }
XF_FUNCTION xf_soft xf_log10_e() { return {0xde5bd8a937287195u, -2, 1, false}; }
XF_FUNCTION xf_soft xf_rsqrt_pi() { return {0x906eba8214db688du, -1, 1, false}; }

XF_FUNCTION xf_soft xf_soft_rsqrt(xf_soft x) { return 1 / xf_soft_sqrt(x); }
XF_FUNCTION xf_soft xf_soft_hypot(xf_soft a, xf_soft b) {
  return a.kind == 2 || b.kind == 2 ? xf_infinity(false) : xf_soft_sqrt(a * a + b * b);
}

// exp(r) - 1, for |r| <= 1/2.
XF_FUNCTION xf_soft xf_exp_series(xf_soft r) {
  xf_soft sum = 1;
  for (i64 k = 17; k > 1; --k) sum = sum * r / k + 1;
  return sum * r;
}
XF_FUNCTION xf_soft xf_soft_exp(xf_soft x) {
  if (!x.Below(14)) return x.kind == 3 ? x : x.negative ? xf_soft(0) : xf_infinity(false);
  const xf_soft k = xf_soft_round(x * xf_log2_e());
  const xf_soft r = xf_soft_fma(-k, xf_ln2(), x) - k * xf_ln2_rest();
  return (xf_exp_series(r) + 1).Scaled((i32)k.Integer());
}
XF_FUNCTION xf_soft xf_soft_exp2(xf_soft x) {
  if (!x.Below(14)) return xf_soft_exp(x);
  const xf_soft k = xf_soft_round(x);
  return (xf_exp_series((x - k) * xf_ln2()) + 1).Scaled((i32)k.Integer());
}
XF_FUNCTION xf_soft xf_soft_expm1(xf_soft x) {
  return x.Below(-1) ? xf_exp_series(x) : xf_soft_exp(x) - 1;
}

// q/3 + q^2/5 + ..., for |q| <= 0.04. With q = s^2 it is atanh(s)/s - 1, and with -s^2 that of atan.
XF_FUNCTION xf_soft xf_arc_series(xf_soft q) {
  xf_soft sum = 0;
  for (i64 k = 29; k > 1; k -= 2) sum = (sum + xf_soft(1) / k) * q;
  return sum;
}
// log(x) = power * ln(2) + head + tail, for a finite x > 0.
struct xf_logarithm {
  xf_soft power, head, tail;
  XF_FUNCTION xf_logarithm(xf_soft x) : power(0), head(0), tail(0) {
    const i32 exponent = x.exponent + (x.digits > 0xb504f333f9de6484u);
    const xf_soft m = x.Scaled(-exponent), s = (m - 1) / (m + 1);
    power = exponent;
    head = s.Scaled(1);
    tail = (xf_soft_fma(-s, m + 1, m - 1) / (m + 1) + s * xf_arc_series(s * s)).Scaled(1);
  }
};
XF_FUNCTION xf_soft xf_soft_log(xf_soft x) {
  if (x.kind == 0) return xf_infinity(true);
  if (x.negative || x.kind != 1) return x.negative ? xf_nan() : x;
  const xf_logarithm parts(x);
  return xf_soft_fma(parts.power, xf_ln2(), parts.head + parts.tail);
}
XF_FUNCTION xf_soft xf_soft_log2(xf_soft x) { return xf_soft_log(x) * xf_log2_e(); }
XF_FUNCTION xf_soft xf_soft_log10(xf_soft x) { return xf_soft_log(x) * xf_log10_e(); }
XF_FUNCTION xf_soft xf_soft_log1p(xf_soft x) {
  if (!x.Below(-2)) return xf_soft_log(x + 1);
  const xf_soft s = x / (x + 2);
  return (s * (xf_arc_series(s * s) + 1)).Scaled(1);
}

XF_FUNCTION xf_soft xf_soft_pow(xf_soft x, xf_soft y) {
  if (y.kind == 0 || x == 1 || (x == -1 && y.kind == 2)) return 1;
  if (x.kind == 3 || y.kind == 3) return xf_nan();
  const bool whole = xf_soft_trunc(y) == y;
  if (x.negative && x.kind == 1 && !whole) return xf_nan();
  const bool negative = x.negative && whole && y.Below(63) && (y.Integer() & 1);
  const xf_soft rough = y * xf_soft_log(x.Abs());
  if (!rough.Below(11)) return xf_soft_exp(rough).Signed(negative);
  // The whole multiples of ln(2) are taken out before anything is rounded.
  const xf_logarithm parts(x.Abs());
  const xf_soft k = xf_soft_round(rough * xf_log2_e()), left = xf_soft_fma(y, parts.power, -k);
  const xf_soft r =
      xf_soft_fma(y, parts.head, left * xf_ln2()) + y * parts.tail + left * xf_ln2_rest();
  return (xf_exp_series(r) + 1).Scaled((i32)k.Integer()).Signed(negative);
}

// The 64 bits of 2/pi that follow its first `start` bits after the point.
XF_FUNCTION u64 xf_two_over_pi(i32 start) {
  const u64 words[] = {
      0xa2f9836e4e441529u, 0xfc2757d1f534ddc0u, 0xdb6295993c439041u, 0xfe5163abdebbc561u,
      0xb7246e3a424dd2e0u, 0x06492eea09d1921cu, 0xfe1deb1cb129a73eu, 0xe88235f52ebb4484u,
      0xe99c7026b45f7e41u, 0x3991d639835339f4u, 0x9c845f8bbdf9283bu, 0x1ff897ffde05980fu,
      0xef2f118b5a0a6d1fu, 0x6d367ecf27cb09b7u, 0x4f463f669e5fea2du, 0x7527bac7ebe5f17bu,
      0x3d0739f78a5292eau, 0x6bfb5fb11f8d5d08u, 0x56033046fc7b6babu, 0xf0cfbc209af4361du};
  if (start < 0) return start <= -64 ? 0 : words[0] >> -start;
  const i32 word = start / 64, shift = start % 64;
  return shift == 0 ? words[word] : words[word] << shift | words[word + 1] >> (64 - shift);
}
// sin(r + quarter * pi/2), for |r| <= pi/4.
XF_FUNCTION xf_soft xf_sine_series(xf_soft r, u64 quarter) {
  const xf_soft square = r * r;
  xf_soft sum = 1;
  for (i64 k = quarter & 1 ? 20 : 21; k > 1; k -= 2) sum = 1 - sum * square / (k * (k - 1));
  if (!(quarter & 1)) sum = sum * r;
  return quarter & 2 ? -sum : sum;
}
// sin(|x| + quarter * pi/2). Payne and Hanek's reduction gives |x| * 2/pi modulo 4.
XF_FUNCTION xf_soft xf_sine(xf_soft x, u64 quarter) {
  if (x.kind >= 2) return xf_nan();
  if (x.Below(-1)) return xf_sine_series(x.Abs(), quarter);
  const u64 m = x.digits >> 11;
  const i32 start = x.exponent - 54;
  const u64 w0 = xf_two_over_pi(start), w1 = xf_two_over_pi(start + 64);
  const u64 w2 = xf_two_over_pi(start + 128), middle = m * w1 + xf_soft::High(m, w2);
  const u64 top = m * w0 + xf_soft::High(m, w1) + (middle < m * w1);
  u64 high = top << 2 | middle >> 62, low = middle << 2 | m * w2 >> 62;
  const bool past_half = high >> 63;
  if (past_half) high = ~high, low = ~low;
  return xf_sine_series(xf_soft::Make(past_half, -2, high, low) * xf_pi(),
                        quarter + (top >> 62) + past_half);
}
XF_FUNCTION xf_soft xf_soft_sin(xf_soft x) { return xf_sine(x, x.negative ? 2 : 0); }
XF_FUNCTION xf_soft xf_soft_cos(xf_soft x) { return xf_sine(x, 1); }
XF_FUNCTION xf_soft xf_soft_tan(xf_soft x) { return xf_soft_sin(x) / xf_soft_cos(x); }

XF_FUNCTION xf_soft xf_soft_atan(xf_soft x) {
  const bool large = !x.Below(0);
  xf_soft t = large ? 1 / x.Abs() : x.Abs();
  i32 halvings = 0;
  for (; halvings < 2 && !t.Below(-3); ++halvings) t = t / (xf_soft_sqrt(t * t + 1) + 1);
  const xf_soft angle = (t * (xf_arc_series(-(t * t)) + 1)).Scaled(halvings);
  return (large ? xf_pi().Scaled(-1) - angle : angle).Signed(x.negative);
}
XF_FUNCTION xf_soft xf_soft_atan2(xf_soft y, xf_soft x) {
  const bool same = x.kind == y.kind && (x.kind == 0 || x.kind == 2);
  const xf_soft angle = xf_soft_atan(same ? xf_soft(x.kind / 2) : (y / x).Abs());
  return (x.negative ? xf_pi() - angle : angle).Signed(y.negative);
}
XF_FUNCTION xf_soft xf_soft_asin(xf_soft x) {
  return xf_soft_atan2(x, xf_soft_sqrt(xf_soft_fma(-x, x, 1)));
}
XF_FUNCTION xf_soft xf_soft_acos(xf_soft x) {
  return xf_soft_atan2(xf_soft_sqrt(xf_soft_fma(-x, x, 1)), x);
}

XF_FUNCTION xf_soft xf_soft_sinh(xf_soft x) {
  const xf_soft e = xf_soft_expm1(x.Abs());
  return (e.kind == 2 ? e : e + e / (e + 1)).Scaled(-1).Signed(x.negative);
}
XF_FUNCTION xf_soft xf_soft_cosh(xf_soft x) {
  const xf_soft e = xf_soft_exp(x.Abs());
  return (e + 1 / e).Scaled(-1);
}
XF_FUNCTION xf_soft xf_soft_tanh(xf_soft x) {
  const xf_soft e = xf_soft_expm1(x.Abs().Scaled(1));
  return (e.kind == 2 ? xf_soft(1) : e / (e + 2)).Signed(x.negative);
}
XF_FUNCTION xf_soft xf_soft_asinh(xf_soft x) {
  if (x.kind != 1) return x;
  return xf_soft_log1p(x.Abs() + x * x / (xf_soft_sqrt(x * x + 1) + 1)).Signed(x.negative);
}
XF_FUNCTION xf_soft xf_soft_acosh(xf_soft x) {
  return x < 1 ? xf_nan() : xf_soft_log1p(x - 1 + xf_soft_sqrt(xf_soft_fma(x, x, -1)));
}
XF_FUNCTION xf_soft xf_soft_atanh(xf_soft x) {
  return xf_soft_log1p(x.Abs().Scaled(1) / (1 - x.Abs())).Scaled(-1).Signed(x.negative);
}

// erf(x), for |x| < 3/2.
XF_FUNCTION xf_soft xf_erf_series(xf_soft x) {
  const xf_soft square = x * x;
  xf_soft sum = 1;
  for (i64 k = 59; k > 1; k -= 2) sum = sum * square.Scaled(1) / k + 1;
  return (sum * x * xf_soft_exp(-square) * xf_rsqrt_pi()).Scaled(1);
}
// erfc(x) for x >= 3/2, by Laplace's continued fraction.
XF_FUNCTION xf_soft xf_erfc_fraction(xf_soft x) {
  if (!x.Below(6)) return x.kind == 3 ? x : xf_soft(0);
  const xf_soft square = x * x;
  xf_soft above = x, below = 1;
  for (i64 k = 16 + 320 / square.Integer(); k > 0; --k) {
    const xf_soft next = xf_soft_fma(x, above, (below * k).Scaled(-1));
    below = above, above = next;
  }
  return xf_soft_exp(-square) * (1 - xf_soft_fma(x, x, -square)) * xf_rsqrt_pi() * below / above;
}
XF_FUNCTION xf_soft xf_soft_erf(xf_soft x) {
  if (x.Abs().Scaled(1) < 3) return xf_erf_series(x);
  return (1 - xf_erfc_fraction(x.Abs())).Signed(x.negative);
}
XF_FUNCTION xf_soft xf_soft_erfc(xf_soft x) {
  if (x.Abs().Scaled(1) < 3) return 1 - xf_erf_series(x);
  return x.negative ? 2 - xf_erfc_fraction(-x) : xf_erfc_fraction(x);
}

// lgamma(2 + z) for z >= -1/2: Stirling's series at 16 + z, less the same at 16, less the factors
// between. Every term has z as a factor, so the zero at z = 0 costs no precision.
XF_FUNCTION xf_soft xf_lgamma_near_two(xf_soft z) {
  const i64 numerators[] = {-3617, 1, -691, 1, -1, 1, -1, 1};
  const i64 denominators[] = {122400, 156, 360360, 1188, 1680, 1260, 360, 12};
  const xf_soft u = 1 / (z + 16), v = xf_soft(1).Scaled(-4);
  xf_soft at_v = 0, slope = 0;  // The series at v, and its divided difference between u and v.
  for (i32 i = 0; i < 16; ++i) {
    slope = slope * u + at_v;
    at_v = at_v * v + (i % 2 == 0 ? xf_soft(numerators[i / 2]) / denominators[i / 2] : xf_soft(0));
  }
  xf_soft growth = 0;  // The product of 1 + z/k, less 1.
  for (i64 k = 2; k < 16; ++k) growth = xf_soft_fma(growth + 1, z / k, growth);
  return (xf_soft_log1p(z * v) * 31).Scaled(-1) + z * (xf_soft_log(z + 16) - 1) -
         slope * z * u * v - xf_soft_log1p(growth);
}
XF_FUNCTION xf_soft xf_lgamma_positive(xf_soft x) {
  if (x.Below(-1)) return xf_lgamma_near_two(x) - xf_soft_log1p(x) - xf_soft_log(x);
  if (x.Scaled(1) < 3) return xf_lgamma_near_two(x - 1) - xf_soft_log1p(x - 1);
  return xf_lgamma_near_two(x - 2);
}
XF_FUNCTION xf_soft xf_soft_lgamma(xf_soft x) {
  if (x.kind != 1) return x.kind == 3 ? x : xf_infinity(false);
  if (!x.negative) return xf_lgamma_positive(x);
  const xf_soft off = (x - xf_soft_round(x)).Abs();
  const xf_soft sine = off.Below(-2) ? xf_sine_series(off * xf_pi(), 0)
                                     : xf_sine_series((off - xf_soft(1).Scaled(-1)) * xf_pi(), 1);
  return xf_soft_log(xf_pi() / (sine * -x)) - xf_lgamma_positive(-x);
}
)library"
