// Arithmetic on the simulator against the host's. Most tables hold an expression that is compiled
// for both.

#include <bit>
#include <cfenv>
#include <cmath>
#include <limits>
#include <random>

#include "simulators/cuda/harness.h"

namespace crossfuse::cudasim {
namespace {

using u64 = unsigned long long;
using i64 = long long;

// An expression of a and b.
template <typename T, typename Expected = T>
struct Case {
  std::string device;
  Expected (*host)(T a, T b);
  double ulps = 0;  // From the correctly rounded result.
  double absolute = 0;
};

const char* const kPrelude = R"(
  using u64 = unsigned long long;
  using i64 = long long;
  __device__ float F(u64 a) { return __int_as_float(a); }
  __device__ double D(u64 a) { return __longlong_as_double(a); }
  __device__ u64 Bits(float a) { return a != a ? 1 : __float_as_uint(a); }
  __device__ u64 Bits(double a) { return a != a ? 1 : __double_as_longlong(a); }
  #define ASM(out, code, ...) \
    [&] { decltype(out) r; asm(code : "=h"(r) : __VA_ARGS__); return r; }()
  #define H(a) "h"((unsigned short)(a))
  __device__ unsigned short half;
)";
float F(u64 a) { return std::bit_cast<float, uint32_t>(a); }
double D(u64 a) { return std::bit_cast<double>(a); }
u64 Bits(float a) { return a != a ? 1 : std::bit_cast<uint32_t>(a); }
u64 Bits(double a) { return a != a ? 1 : std::bit_cast<u64>(a); }

class Numeric : public SimulatorTest {
 protected:
  // Returns each case's results in turn.
  template <typename T, typename Expected>
  static std::vector<T> Evaluate(const char* type, const std::vector<Case<T, Expected>>& cases,
                                 const std::vector<T>& a, const std::vector<T>& b) {
    std::string source = kPrelude + std::string("using T = ") + type + R"(;
      KERNEL evaluate(const T* as, const T* bs, T* out, int n) {
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i >= n) return;
        const T a = as[i], b = bs[i];)";
    for (const auto& c : cases) source += "out[i] = " + c.device + "; out += n;\n";
    const int n = a.size();
    const CUdeviceptr out = Allocate<T>(n * cases.size());
    EXPECT_CU(
        Launch(Load(source + "}", "evaluate"), {n / 128u + 1, 128}, Upload(a), Upload(b), out, n));
    return Download<T>(out, n * cases.size());
  }

  template <typename T>
  static void CheckMath(const char* type);
  static void CheckExactly(const std::vector<Case<u64>>& cases);
};

template <typename T>
void Numeric::CheckMath(const char* type) {
  using L = long double;
#define HOST(expression)                   \
  [](T x, T y) -> L {                      \
    [[maybe_unused]] const L a = x, b = y; \
    return expression;                     \
  }
#define ONE(f, ...) {#f "(a)", HOST(f##l(a)), __VA_ARGS__}
#define TWO(f, ...) {#f "(a, b)", HOST(f##l(a, b)), __VA_ARGS__}
  const double near_zeros = sizeof(T) == 4 ? 3e-6 : 1e-11;
  const std::vector<Case<T, L>> cases = {
      ONE(sin, 2),
      ONE(cos, 2),
      ONE(tan, 4),
      ONE(asin, 2),
      ONE(acos, 2),
      ONE(atan, 2),
      ONE(sinh, 3),
      ONE(cosh, 2),
      ONE(tanh, 2),
      ONE(asinh, 3),
      ONE(acosh, 4),
      ONE(atanh, 3),
      ONE(exp, 2),
      ONE(exp2, 2),
      ONE(exp10, 2),
      ONE(expm1, 2),
      ONE(log, 1),
      ONE(log2, 1),
      ONE(log10, 2),
      ONE(log1p, 1),
      ONE(logb, 0),
      ONE(cbrt, 1),
      ONE(sqrt, 0),
      ONE(erf, 2),
      ONE(erfc, 5),
      ONE(tgamma, 10),
      ONE(lgamma, 6, near_zeros),
      ONE(j0, 9, near_zeros),
      ONE(j1, 9, near_zeros),
      ONE(y0, 9, near_zeros),
      ONE(y1, 9, near_zeros),
      ONE(floor, 0),
      ONE(ceil, 0),
      ONE(trunc, 0),
      ONE(round, 0),
      ONE(rint, 0),
      TWO(pow, 4),
      TWO(atan2, 3),
      TWO(hypot, 3),
      TWO(fmod, 0),
      TWO(remainder, 0),
      TWO(fmin, 0),
      TWO(fmax, 0),
      TWO(fdim, 0),
      {"a / b", HOST(a / b), 0},
      {"rsqrt(a)", HOST(1 / sqrtl(a)), 2},
      {"rcbrt(a)", HOST(1 / cbrtl(a)), 2},
      {"ldexp(a, -70)", HOST(ldexpl(a, -70)), 0},
      {"nextafter(a, b)", HOST(std::nextafter(x, y)), 0},
      {"normcdf(a)", HOST(erfcl(-a / sqrtl(2)) / 2), 6},
      {"sinpi(a)", HOST(sinl(M_PIl * remainderl(a, 2))), 2, 1e-18},
      {"erf(erfinv(a))", HOST(fabsl(a) <= 1 ? a : NAN), 8},
      {"erfc(erfcinv(a))", HOST(a >= 0 && a <= 2 ? a : NAN), 8, near_zeros},
      {"erfcx(fabs(fmod(a, T(9))))", HOST(expl(powl(fmodl(a, 9), 2)) * erfcl(fabsl(fmodl(a, 9)))),
       5},
      {"cyl_bessel_i0(fmod(a, T(20)))",
       HOST(std::isfinite(a) ? std::cyl_bessel_il(0, fabsl(fmodl(a, 20))) : NAN), 7}};
#undef TWO
#undef ONE
#undef HOST

  using Limits = std::numeric_limits<T>;
  const T edges[] = {0,
                     -T{0},
                     1,
                     -1,
                     0.5,
                     2.5,
                     -3,
                     1e10,
                     -1e22,
                     Limits::denorm_min(),
                     Limits::min(),
                     Limits::max() / 2,
                     INFINITY,
                     -INFINITY,
                     NAN};
  std::vector<T> a, b;
  for (T x : edges) {
    for (T y : edges) a.push_back(x), b.push_back(y);
  }
  std::mt19937 random(1);
  std::uniform_real_distribution<T> unit(-1, 1);
  for (int i = 0; i < 700; ++i) {
    a.push_back(std::ldexp(unit(random), i % 24 - 6));
    b.push_back(unit(random) * 8);
  }
  const std::vector<T> results = Evaluate(type, cases, a, b);
  for (size_t c = 0; c < cases.size(); ++c) {
    for (size_t i = 0; i < a.size(); ++i) {
      const L exact = cases[c].host(a[i], b[i]);
      const T got = results[c * a.size() + i], rounded = exact;
      if (got == rounded || (std::isnan(got) && std::isnan(rounded))) continue;
      const L ulp = std::max<L>(Limits::denorm_min(), ldexpl(Limits::epsilon(), ilogbl(exact)));
      if (fabsl(got - rounded) <= cases[c].ulps * ulp + cases[c].absolute) continue;
      ADD_FAILURE() << cases[c].device << " with " << a[i] << ", " << b[i] << " gave " << got
                    << ", which is " << fabsl(got - exact) / ulp << " ulps from " << exact;
      break;
    }
  }
}

TEST_F(Numeric, MathLibraryInSinglePrecision) { CheckMath<float>("float"); }
TEST_F(Numeric, MathLibraryInDoublePrecision) { CheckMath<double>("double"); }

void Numeric::CheckExactly(const std::vector<Case<u64>>& cases) {
  std::vector<u64> edges = {0,          1,          7,          31,         32,     63,
                            64,         127,        128,        0x7fff,     0x8000, 0x7fffffff,
                            0x80000000, 0xffffffff, 1ull << 63, ~0ull >> 1, ~0ull,  -7ull};
  for (double x : {0.5, -2.5, 3.5, 65519.9, 65520., 0x1p-25, 0x1.8p-24, 0x1.002p0, 0x1.006p0,
                   0x1.00200000001p0, 0x1.01p0, 0x1p31, -0x1p63, 0x1p64, 1e39, -HUGE_VAL}) {
    edges.push_back(Bits(x));
    edges.push_back(Bits(static_cast<float>(x)));
  }
  std::vector<u64> a, b;
  for (u64 x : edges) {
    for (u64 y : edges) a.push_back(x), b.push_back(y);
  }
  std::mt19937_64 random(2);
  for (int i = 0; i < 3000; ++i) {
    const double x = std::ldexp(static_cast<i64>(random()), i % 100 - 95);
    a.push_back(i % 3 == 0   ? random() >> i % 64
                : i % 3 == 1 ? Bits(x)
                             : Bits(static_cast<float>(x)));
    b.push_back(random() >> i % 61);
  }
  const std::vector<u64> results = Evaluate("u64", cases, a, b);
  for (size_t c = 0; c < cases.size(); ++c) {
    for (size_t i = 0; i < a.size(); ++i) {
      const u64 got = results[c * a.size() + i], expected = cases[c].host(a[i], b[i]);
      if (got == expected) continue;
      ADD_FAILURE() << cases[c].device << std::hex << " with " << a[i] << ", " << b[i] << " gave "
                    << got << ", not " << expected;
      break;
    }
  }
}

#define AS(device, ...) \
  {device, []([[maybe_unused]] u64 a, [[maybe_unused]] u64 b) -> u64 { return __VA_ARGS__; }}
#define SAME(...) AS(#__VA_ARGS__, __VA_ARGS__)

// NOLINTBEGIN(google-readability-casting): these are the casts under test, in both languages.
TEST_F(Numeric, Integers) {
  CheckExactly({
      SAME(a * b + a),
      SAME(b ? a / b : 0),
      SAME(b ? a % b : 0),
      SAME(a / 1000003),
      SAME(b + 1 > 1 ? i64(a) / i64(b) : 0),
      SAME(b + 1 > 1 ? i64(a) % i64(b) : 0),
      SAME(unsigned(b) + 1 > 1 ? int(a) / int(b) : 0),
      SAME(unsigned(b) + 1 > 1 ? int(a) % int(b) : 0),
      SAME(int(a) / -7),
      SAME(unsigned(a) % 50257),
      SAME(short(b) ? short(short(a) / short(b)) : 0),
      SAME((signed char)(b) ? (signed char)(a) % (signed char)(b) : 0),
      SAME((unsigned char)(a) * (signed char)(b)),
      SAME(short(a) * short(b)),
      SAME(i64(int(a)) * int(b)),
      SAME(u64(unsigned(a)) * unsigned(b) + b),
      SAME(a << (b & 63)),
      SAME(i64(a) >> (b & 63)),
      SAME(int(a) >> (b & 31)),
      SAME(short(a) >> (b & 15)),
      SAME((a >> 13) & 0x1ff),
      SAME(i64(a << 9) >> 40),
      SAME(unsigned(a) << 5 | unsigned(a) >> 27),
      SAME((a & ~0xff00ull) | (b & 0xff) << 8),
      SAME(short(a) < short(b) ? a : ~b),
      SAME(int(a) < int(b) ? int(a) : int(b)),
      SAME((a < b) != (i64(a) <= i64(b))),
      AS("__umul64hi(a, b)", (__uint128_t(a) * b) >> 64),
      AS("__mul64hi(a, b)", (__int128_t(i64(a)) * i64(b)) >> 64),
      AS("__mulhi(a, b)", (i64(int(a)) * int(b)) >> 32),
      AS("__dp4a(int(a), 0x01ff0002, 5)", int8_t(a) * 2 - int8_t(a >> 16) + int8_t(a >> 24) + 5),
      AS("__dp2a_hi(unsigned(a), 0xff020000u, 0u)", uint16_t(a) * 2 + uint16_t(a >> 16) * 255),
      AS("__vmaxs2(a, b)",
         uint16_t(std::max<short>(a, b)) | u64(uint16_t(std::max<short>(a >> 16, b >> 16))) << 16),
      AS("__popcll(a)", std::popcount(a)),
      AS("__clzll(a)", std::countl_zero(a)),
      AS("__ffs(a)", __builtin_ffs(a)),
      AS("__byte_perm(a, b, 0x0123)", __builtin_bswap32(a)),
      AS("__funnelshift_r(a, b, a >> 8)", unsigned((b << 32 | unsigned(a)) >> (a >> 8 & 31))),
      AS("__funnelshift_l(a, b, a >> 8)", (b << 32 | unsigned(a)) << (a >> 8 & 31) >> 32),
      AS(R"([&] { u64 r; asm("{.reg.u64 t; sub.cc.u64 t, %1, %2; subc.u64 %0, %2, %1;}"
                             : "=l"(r) : "l"(a), "l"(b)); return r; }())",
         b - a - (a < b)),
  });
}

// Evaluates `f` with the host rounding in this direction.
template <typename F>
u64 Rounded(int direction, F f) {
  std::fesetround(direction);
  const volatile auto result = f();
  std::fesetround(FE_TONEAREST);
  return Bits(result);
}

// The value of a 16-bit float with this many bits of fraction, with infinity as a power of two.
double HalfValue(unsigned bits, int fraction_bits) {
  const int exponent = (bits & 0x7fff) >> fraction_bits, bias = (1 << (14 - fraction_bits)) - 1;
  const int fraction = (bits & ((1 << fraction_bits) - 1)) | (exponent != 0) << fraction_bits;
  return std::ldexp(bits & 0x8000 ? -1.0 * fraction : fraction,
                    std::max(exponent, 1) - bias - fraction_bits);
}

// Finds the neighbours of x by bisection, and picks one.
u64 ToHalf(long double x, int fraction_bits, bool toward_zero = false) {
  if (std::isnan(x)) return 0x7fff;
  unsigned low = 0, high = 0x7fff >> fraction_bits << fraction_bits;
  const unsigned sign = std::signbit(x) ? 0x8000 : 0;
  x = fabsl(x);
  if (std::isinf(x)) return sign | high;
  while (high - low > 1) {
    const unsigned middle = (low + high) / 2;
    (HalfValue(middle, fraction_bits) <= x ? low : high) = middle;
  }
  const double tie = (HalfValue(low, fraction_bits) + HalfValue(high, fraction_bits)) / 2;
  return sign | (toward_zero || x < tie || (x == tie && low % 2 == 0) ? low : high);
}

template <typename To>
To Clamped(long double x, To nan) {
  using Limits = std::numeric_limits<To>;
  return x != x ? nan : To(std::clamp<long double>(x, Limits::min(), Limits::max()));
}

TEST_F(Numeric, ConversionsAndRounding) {
#define ROUNDED(direction, ...) Rounded(direction, [&] { return __VA_ARGS__; })
  std::vector<Case<u64>> cases = {
      SAME(Bits(float(a))),
      SAME(Bits(float(i64(a)))),
      SAME(Bits(double(a))),
      SAME(Bits(float(unsigned(a)))),
      SAME(Bits(float(short(a)))),
      SAME(Bits(double(int(a)))),
      SAME(Bits(float(D(a)))),
      SAME(Bits(double(F(a)))),
      AS("__float2int_rz(F(a))", Clamped<int>(F(a), 0)),
      AS("__float2uint_rn(F(a))", Clamped<unsigned>(rintl(F(a)), 0)),
      AS("__float2ll_rd(F(a))", Clamped<i64>(floorl(F(a)), INT64_MIN)),
      AS("__double2ull_ru(D(a))", Clamped<u64>(ceill(D(a)), 1ull << 63)),
      AS("Bits(__saturatef(F(a)))", Bits(F(a) > 0 ? std::min(F(a), 1.f) : 0.f)),
      AS("Bits(__ull2float_rz(a))", ROUNDED(FE_TOWARDZERO, float((long double)a))),
      AS("Bits(__int2float_ru(a))", ROUNDED(FE_UPWARD, float(int(a)))),
      AS("Bits(__double2float_rd(D(a)))", ROUNDED(FE_DOWNWARD, float(D(a)))),
      AS("Bits(__fadd_rd(F(a), F(b)))", ROUNDED(FE_DOWNWARD, F(a) + F(b))),
      AS("Bits(__fdiv_ru(F(a), F(b)))", ROUNDED(FE_UPWARD, F(a) / F(b))),
      AS("Bits(__dmul_rz(D(a), D(a)))", ROUNDED(FE_TOWARDZERO, D(a) * D(a))),
      AS("Bits(__fmaf_rz(F(a), F(a), F(b)))", ROUNDED(FE_TOWARDZERO, std::fma(F(a), F(a), F(b)))),
      AS(R"(ASM(half, "cvt.rn.f16.f32 %0, %1;", "f"(F(a))))", ToHalf(F(a), 10)),
      AS(R"(ASM(half, "cvt.rz.f16.f32 %0, %1;", "f"(F(a))))", ToHalf(F(a), 10, true)),
      AS(R"(ASM(half, "cvt.rn.f16.f64 %0, %1;", "d"(D(a))))", ToHalf(D(a), 10)),
      AS(R"(ASM(half, "cvt.rn.f16.s64 %0, %1;", "l"(a)))", ToHalf(i64(a), 10)),
      AS(R"(ASM(half, "cvt.sat.s16.s64 %0, %1;", "l"(a)))", uint16_t(Clamped<short>(i64(a), 0))),
      AS(R"(ASM(half, "{.reg.f32 f; cvt.f32.f16 f, %1; cvt.rn.f16.f32 %0, f;}", H(a)))",
         (a & 0x7fff) > 0x7c00 ? 0x7fff : a & 0xffff),
      AS(R"(ASM(half, "mul.rn.f16 %0, %1, %2;", H(a & 0xbfff), H(b & 0xdfff)))",
         ToHalf(HalfValue(a & 0xbfff, 10) * HalfValue(b & 0xdfff, 10), 10)),
  };
#undef ROUNDED
  if (Architecture() >= 90) {
    cases.insert(cases.end(),
                 {
                     AS(R"(ASM(half, "cvt.rn.bf16.f32 %0, %1;", "f"(F(a))))", ToHalf(F(a), 7)),
                     AS(R"(ASM(half, "cvt.rn.bf16.f64 %0, %1;", "d"(D(a))))", ToHalf(D(a), 7)),
                     AS(R"(ASM(half, "cvt.rn.bf16.u64 %0, %1;", "l"(a)))", ToHalf(a, 7)),
                     AS(R"([&] { unsigned r; asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
                                    : "=r"(r) : "f"(F(a)), "f"(F(b))); return r; }())",
                        ToHalf(F(a), 7) << 16 | ToHalf(F(b), 7)),
                 });
  }
  if (Architecture() >= 100) {
    cases.push_back(AS(R"([&] { u64 r; asm("add.rn.f32x2 %0, %1, %2;" : "=l"(r) : "l"(a), "l"(b));
                                return Bits(F(r)) - Bits(F(r >> 32)); }())",
                       Bits(F(a) + F(b)) - Bits(F(a >> 32) + F(b >> 32))));
  }
  CheckExactly(cases);
}
// NOLINTEND(google-readability-casting)

}  // namespace
}  // namespace crossfuse::cudasim
