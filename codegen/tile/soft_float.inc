R"library(
// Floating point out of integer arithmetic, for a scalar unit that has no f64, no fused
// multiply-add and no math library.
//
// An xf_soft has 64 bits of precision and a 32-bit exponent. Its arithmetic rounds to odd, so
// rounding one result to f32 or f64 is the same as rounding the exact value.

struct xf_soft {
  u64 digits;    // A finite value is digits * 2^(exponent - 63), and their top bit is set.
  i32 exponent;
  i32 kind;      // 0 zero, 1 finite, 2 infinite, 3 NaN.
  bool negative;

  XF_FUNCTION xf_soft(u64 d, i32 e, i32 k, bool n) : digits(d), exponent(e), kind(k), negative(n) {}
  XF_FUNCTION xf_soft(i64 n) : xf_soft(Make(n < 0, 63, n < 0 ? 0 - (u64)n : (u64)n, 0)) {}

  // (high + low / 2^64) * 2^(exponent - 63)
  static XF_FUNCTION xf_soft Make(bool negative, i32 exponent, u64 high, u64 low) {
    if (high == 0 && low == 0) return {0, 0, 0, negative};
    if (high == 0) high = low, low = 0, exponent -= 64;
    for (i32 n = 32; high >> 63 == 0; n /= 2) {
      if (high >> (64 - n) == 0) high = high << n | low >> (64 - n), low <<= n, exponent -= n;
    }
    return {high | (low != 0), exponent, 1, negative};
  }
  static XF_FUNCTION u64 High(u64 a, u64 b) {
    const u64 a0 = (u32)a, a1 = a >> 32, b0 = (u32)b, b1 = b >> 32;
    const u64 middle = a1 * b0 + (a0 * b0 >> 32);
    return a1 * b1 + (middle >> 32) + ((a0 * b1 + (u32)middle) >> 32);
  }
  // Keeps in the lowest bit whether any other was lost.
  static XF_FUNCTION void ShiftRight(u64& high, u64& low, i32 n) {
    for (i32 i = 0; i < 2 && n >= 64; ++i) low = high | (low != 0), high = 0, n -= 64;
    n &= 63;
    if (n != 0) low = high << (64 - n) | low >> n | (low << (64 - n) != 0), high >>= n;
  }
  // a * b + c
  static XF_FUNCTION xf_soft Fused(xf_soft a, xf_soft b, xf_soft c) {
    const bool sign = a.negative != b.negative;
    if (a.kind == 3 || b.kind == 3 || c.kind == 3) return {0, 0, 3, false};
    if (a.kind == 2 || b.kind == 2) {
      const bool invalid = a.kind == 0 || b.kind == 0 || (c.kind == 2 && c.negative != sign);
      return {0, 0, invalid ? 3 : 2, sign};
    }
    if (c.kind == 2) return c;
    if (a.kind == 0 || b.kind == 0) return c.kind == 0 ? xf_soft(0, 0, 0, sign && c.negative) : c;
    u64 high = High(a.digits, b.digits), low = a.digits * b.digits, c_high = c.digits, c_low = 0;
    const i32 exponent = a.exponent + b.exponent + 1;
    if (c.kind == 0) return Make(sign, exponent, high, low);
    const i32 top = (exponent > c.exponent ? exponent : c.exponent) + 1;
    ShiftRight(high, low, top - exponent);
    ShiftRight(c_high, c_low, top - c.exponent);
    if (sign == c.negative) return Make(sign, top, high + c_high + (low + c_low < low), low + c_low);
    if (high == c_high && low == c_low) return {0, 0, 0, false};
    if (high > c_high || (high == c_high && low > c_low)) {
      return Make(sign, top, high - c_high - (low < c_low), low - c_low);
    }
    return Make(!sign, top, c_high - high - (c_low < low), c_low - low);
  }

  XF_FUNCTION xf_soft Signed(bool sign) const { return {digits, exponent, kind, sign}; }
  XF_FUNCTION xf_soft Abs() const { return Signed(false); }
  XF_FUNCTION xf_soft Scaled(i32 power) const { return {digits, exponent + power, kind, negative}; }
  // Whether the magnitude is below 2^power.
  XF_FUNCTION bool Below(i32 power) const { return kind == 0 || (kind == 1 && exponent < power); }
  // Towards zero, of a magnitude below 2^63.
  XF_FUNCTION i64 Integer() const {
    const i64 n = Below(0) ? 0 : (i64)(digits >> (63 - exponent));
    return negative ? -n : n;
  }

  XF_FUNCTION xf_soft operator-() const { return Signed(!negative); }
  friend XF_FUNCTION xf_soft operator+(xf_soft a, xf_soft b) {
    return Fused(a, {(u64)1 << 63, 0, 1, false}, b);
  }
  friend XF_FUNCTION xf_soft operator-(xf_soft a, xf_soft b) { return a + -b; }
  friend XF_FUNCTION xf_soft operator*(xf_soft a, xf_soft b) { return Fused(a, b, {0, 0, 0, true}); }
  friend XF_FUNCTION xf_soft operator/(xf_soft a, xf_soft b) {
    const bool sign = a.negative != b.negative;
    if (a.kind == 3 || b.kind == 3 || (a.kind == b.kind && a.kind != 1)) return {0, 0, 3, false};
    if (a.kind != 1 || b.kind != 1) return {0, 0, a.kind > b.kind ? 2 : 0, sign};
    if ((u32)b.digits == 0) {
      const u64 divisor = b.digits >> 32, quotient = a.digits / divisor;
      const u64 second = a.digits % divisor << 32, third = second % divisor << 32;
      return Make(sign, a.exponent - b.exponent + 31, quotient,
                  second / divisor << 32 | third / divisor | (third % divisor != 0));
    }
    u64 rest = a.digits, quotient = 0;
    bool carry = false;
    i32 exponent = a.exponent - b.exponent + 64;
    for (; quotient >> 63 == 0; --exponent) {
      const bool fits = carry || rest >= b.digits;
      if (fits) rest -= b.digits;
      quotient = quotient << 1 | fits, carry = rest >> 63, rest <<= 1;
    }
    return {quotient | (carry || rest != 0), exponent, 1, sign};
  }
  friend XF_FUNCTION bool operator==(xf_soft a, xf_soft b) {
    if (a.kind != b.kind || a.kind == 3) return false;
    if (a.kind != 1) return a.kind == 0 || a.negative == b.negative;
    return a.negative == b.negative && a.exponent == b.exponent && a.digits == b.digits;
  }
  friend XF_FUNCTION bool operator<(xf_soft a, xf_soft b) {
    if (a.kind == 3 || b.kind == 3 || a == b) return false;
    if (a.negative != b.negative) return a.negative;
    const bool smaller = a.kind != b.kind           ? a.kind < b.kind
                         : a.exponent != b.exponent ? a.exponent < b.exponent
                                                    : a.digits < b.digits;
    return smaller != a.negative;
  }
};

// From and to the IEEE format that has these widths of exponent and fraction.
XF_FUNCTION xf_soft xf_decode(u64 bits, i32 range, i32 precision) {
  const i32 top = (1 << range) - 1, field = (i32)(bits >> precision) & top;
  const u64 unit = (u64)1 << precision, fraction = bits & (unit - 1);
  const bool negative = bits >> (range + precision) & 1;
  if (field == top) return {0, 0, fraction == 0 ? 2 : 3, negative};
  if (field == 0) return xf_soft::Make(negative, 64 - top / 2 - precision, fraction, 0);
  return {(fraction | unit) << (63 - precision), field - top / 2, 1, negative};
}
XF_FUNCTION u64 xf_encode(xf_soft x, i32 range, i32 precision) {
  const i32 top = (1 << range) - 1, field = x.exponent + top / 2;
  const u64 sign = (u64)x.negative << (range + precision), infinity = (u64)top << precision;
  if (x.kind == 0) return sign;
  if (x.kind == 3) return infinity | (u64)1 << (precision - 1);
  if (x.kind == 2 || field >= top) return sign | infinity;
  u64 units = x.digits, rest = 0;
  xf_soft::ShiftRight(units, rest, 63 - precision + (field < 1 ? 1 - field : 0));
  units += (rest | (units & 1)) > (u64)1 << 63;
  return sign | (((u64)(field < 1 ? 0 : field - 1) << precision) + units);
}

XF_FUNCTION xf_soft xf_soft_from_f32(f32 x) { return xf_decode(xf_bits_f32(x), 8, 23); }
XF_FUNCTION f32 xf_round_to_f32(xf_soft x) { return xf_from_bits_f32((u32)xf_encode(x, 8, 23)); }
XF_FUNCTION f32 xf_widen_f16(u16 x) { return xf_round_to_f32(xf_decode(x, 5, 10)); }
XF_FUNCTION u16 xf_narrow_f16(f32 x) { return (u16)xf_encode(xf_soft_from_f32(x), 5, 10); }

typedef struct xf_double {
  u64 bits;

  XF_FUNCTION xf_double(xf_soft x) : bits(xf_encode(x, 11, 52)) {}
  XF_FUNCTION xf_double(f32 x) : xf_double(xf_soft_from_f32(x)) {}
  XF_FUNCTION xf_double(i64 x) : xf_double(xf_soft(x)) {}
  XF_FUNCTION xf_double(i32 x) : xf_double(xf_soft(x)) {}
  XF_FUNCTION xf_double(u64 raw, bool) : bits(raw) {}
  XF_FUNCTION xf_soft Soft() const { return xf_decode(bits, 11, 52); }
  explicit XF_FUNCTION operator f32() const { return xf_round_to_f32(Soft()); }
  explicit XF_FUNCTION operator i64() const { return Soft().Integer(); }
  explicit XF_FUNCTION operator i32() const { return (i32)Soft().Integer(); }

  friend XF_FUNCTION xf_double operator+(xf_double a, xf_double b) { return a.Soft() + b.Soft(); }
  friend XF_FUNCTION xf_double operator-(xf_double a, xf_double b) { return a.Soft() - b.Soft(); }
  friend XF_FUNCTION xf_double operator*(xf_double a, xf_double b) { return a.Soft() * b.Soft(); }
  friend XF_FUNCTION xf_double operator/(xf_double a, xf_double b) { return a.Soft() / b.Soft(); }
  friend XF_FUNCTION bool operator==(xf_double a, xf_double b) { return a.Soft() == b.Soft(); }
  friend XF_FUNCTION bool operator<(xf_double a, xf_double b) { return a.Soft() < b.Soft(); }
  friend XF_FUNCTION bool operator!=(xf_double a, xf_double b) { return !(a == b); }
  friend XF_FUNCTION bool operator>(xf_double a, xf_double b) { return b < a; }
  friend XF_FUNCTION bool operator<=(xf_double a, xf_double b) { return a < b || a == b; }
  friend XF_FUNCTION bool operator>=(xf_double a, xf_double b) { return b <= a; }
} f64;
XF_FUNCTION u64 xf_bits_f64(f64 x) { return x.bits; }
XF_FUNCTION f64 xf_from_bits_f64(u64 bits) { return f64(bits, true); }
XF_FUNCTION xf_soft xf_soft_from_f64(f64 x) { return x.Soft(); }
XF_FUNCTION f64 xf_round_to_f64(xf_soft x) { return x; }

XF_FUNCTION xf_soft xf_soft_fma(xf_soft a, xf_soft b, xf_soft c) { return xf_soft::Fused(a, b, c); }

// To 61 bits.
XF_FUNCTION xf_soft xf_soft_sqrt(xf_soft x) {
  if (x.negative && x.kind != 0) return {0, 0, 3, false};
  if (x.kind != 1) return x;
  const i32 odd = x.exponent & 1;
  u64 unread = odd ? x.digits : x.digits >> 1, root = 0, rest = 0;
  for (i32 i = 0; i < 61; ++i) {
    rest = rest << 2 | unread >> 62, unread <<= 2, root <<= 1;
    if (rest > 2 * root) rest -= 2 * root + 1, root |= 1;
  }
  return {root << 3 | (rest != 0), (x.exponent - odd) / 2, 1, false};
}

XF_FUNCTION xf_soft xf_soft_trunc(xf_soft x) {
  return x.Below(63) ? xf_soft(x.Integer()).Signed(x.negative) : x;
}
XF_FUNCTION xf_soft xf_soft_floor(xf_soft x) {
  const xf_soft whole = xf_soft_trunc(x);
  return x < whole ? whole - 1 : whole;
}
XF_FUNCTION xf_soft xf_soft_ceil(xf_soft x) { return -xf_soft_floor(-x); }
XF_FUNCTION xf_soft xf_soft_round(xf_soft x) {
  if (!x.Below(62)) return x;
  const i64 whole = x.Abs().Integer();
  const xf_soft twice = (x.Abs() - whole).Scaled(1);
  return xf_soft(whole + (1 < twice || (twice == 1 && (whole & 1)))).Signed(x.negative);
}

XF_FUNCTION xf_soft xf_soft_rem(xf_soft a, xf_soft b) {
  if (a.kind >= 2 || b.kind == 0 || b.kind == 3) return {0, 0, 3, false};
  if (a.Abs() < b.Abs()) return a;
  const u64 divisor = b.digits >> 11;
  u64 rest = (a.digits >> 11) % divisor;
  for (i32 n = a.exponent - b.exponent; n > 0; n -= 11) rest = (rest << (n < 11 ? n : 11)) % divisor;
  return xf_soft::Make(a.negative, b.exponent + 11, rest, 0);
}
)library"
