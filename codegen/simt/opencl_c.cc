#include "crossfuse/codegen/simt/opencl_c.h"

#include "absl/strings/str_cat.h"

namespace crossfuse::simt {
namespace {

using absl::StrCat;
using enum c::Intrinsic;
using enum DType;
using Rows = std::vector<c::Definition>;

std::string Preamble(const OpenClFeatures& features) {
  std::string text = "#ifndef XF_CONTRACT\n#pragma OPENCL FP_CONTRACT OFF\n#endif\n";
  for (const auto& [used, extension] :
       {std::pair(features.f16, "cl_khr_fp16"),
        {features.atomics64, "cl_khr_int64_base_atomics"},
        {features.atomics64, "cl_khr_int64_extended_atomics"},
        {features.shuffles == OpenClFeatures::Shuffles::kKhronos, "cl_khr_subgroups"}}) {
    if (used) absl::StrAppend(&text, "#pragma OPENCL EXTENSION ", extension, " : enable\n");
  }
  return text;
}

// A body that gives sin(a + quarters * pi / 2), by Taylor series after a reduction with three parts
// of pi / 2, unless `first` has returned.
std::string TurnedSine(absl::string_view first, int quarters) {
  return absl::StrCat("\n  ", first, R"(
  const f64 k = rint(a * 0.6366197723675814);
  const f64 rough = fma(-k, 6.123233995736766e-17, fma(-k, 1.5707963267948966, a));
  const f64 r = fma(k, 1.4973849048591698e-33, rough), u = r * r;
  f64 s = fma(fma(u, 1.0 / 355687428096000, -1.0 / 1307674368000), u, 1.0 / 6227020800);
  s = fma(fma(fma(s, u, -1.0 / 39916800), u, 1.0 / 362880), u, -1.0 / 5040);
  s = fma(fma(fma(s, u, 1.0 / 120), u, -1.0 / 6) * u, r, r);
  f64 c = fma(fma(u, 1.0 / 20922789888000, -1.0 / 87178291200), u, 1.0 / 479001600);
  c = fma(fma(fma(c, u, -1.0 / 3628800), u, 1.0 / 40320), u, -1.0 / 720);
  c = fma(fma(fma(c, u, 1.0 / 24), u, -0.5), u, 1.0);
  const i32 q = (i32)k + )",
                      quarters, ";\n  return (q & 2 ? -1 : 1) * (q & 1 ? c : s);");
}

// clang-format off
Rows Basics() {
  return {
      {{kThread}, "return (u32)get_local_id(0);"},
      {{kBlock}, "return (u32)get_group_id(0);"},
      {{kBarrier}, "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"},
      {{kMulHigh32}, "return mul_hi(a, b);"},
      {{kMulHigh64}, "return mul_hi(a, b);"},
      {{kToBits, kF32}, "return as_uint(x);"},
      {{kToBits, kF64}, "return as_ulong(x);"},
      {{kFromBits, kF32}, "return as_float(x);"},
      {{kFromBits, kF64}, "return as_double(x);"},

      // OpenCL allows more error than Crossfuse does, and these of Intel's are 3 or 4 ULP out. The
      // polynomial is a fit to (tanh(a) / a - 1) / a^2 that gives a result within 1 ULP.
      {{Op::kTanh, kF32}, R"(
  if (fabs(a) > 1) return copysign(1 - 2 / (exp(2 * fabs(a)) + 1), a);
  const f32 u = a * a;
  f32 p = fma(fma(fma(-0.0003592021f, u, 0.0023038774f), u, -0.0079493495f), u, 0.021488665f);
  p = fma(fma(fma(p, u, -0.0538804f), u, 0.13332352f), u, -0.33333296f);
  return copysign(fma(p * u, a, a), a);)"},
      {{Op::kSin, kF64}, TurnedSine("if (!(a != 0 && fabs(a) < 1e9)) return sin(a);", 0)},
      {{Op::kCos, kF64}, TurnedSine("if (!(fabs(a) < 1e9)) return cos(a);", 1)},
      // PoCL's loses subnormal numbers.
      {{Op::kLog1p, kF32}, "return fabs(a) < 0x1p-25f ? a : log1p(a);"},
      {{Op::kLog1p, kF64}, "return fabs(a) < 0x1p-54 ? a : log1p(a);"},
      // Intel's reaches 1 when the true value is still 4 ULP short of it.
      {{Op::kErf, kF32}, "return fabs(a) > 2 ? copysign(1 - erfc(fabs(a)), a) : erf(a);"},

      // A plain load would be a data race.
      {{kPeek32}, "return atomic_add(p, 0);"},
      {{kCompareSwap32}, "return atomic_cmpxchg(p, old, x);"},
      {{kAtomicSum, kI32}, "atomic_add((__global u32*)p, (u32)x);"},
      {{kAtomicMin, kI32}, "atomic_min(p, x);"},
      {{kAtomicMax, kI32}, "atomic_max(p, x);"},
  };
}

Rows Atomics64() {
  return {
      {{kPeek64}, "return atom_add(p, 0);"},
      {{kCompareSwap64}, "return atom_cmpxchg(p, old, x);"},
      {{kAtomicSum, kI64}, "atom_add((__global u64*)p, (u64)x);"},
      {{kAtomicMin, kI64}, "atom_min(p, x);"},
      {{kAtomicMax, kI64}, "atom_max(p, x);"},
  };
}

Rows Halves(bool native) {
  if (native) {
    return {{{kWidenF16}, "return (f32)as_half(x);"},
            {{kNarrowF16}, "return as_ushort(convert_half_rte(x));"}};
  }
  return {{{kWidenF16}, "return vload_half(0, (const __private half*)&x);"},
          {{kNarrowF16}, "u16 bits; vstore_half_rte(x, 0, (__private half*)&bits); return bits;"}};
}

// Both rely on a group of one dimension being cut into sub-groups of consecutive threads.
Rows Shuffles(OpenClFeatures::Shuffles kind, int width) {
  if (kind == OpenClFeatures::Shuffles::kNone) return {};
  if (kind == OpenClFeatures::Shuffles::kIntel) {
    return {{{kShuffle}, "return intel_sub_group_shuffle(x, lane);"},
            {{kShuffleXor}, "return intel_sub_group_shuffle_xor(x, mask);"},
            {{kBallot}, "return sub_group_reduce_add((u32)vote << get_sub_group_local_id());"}};
  }
  return {
      {{kShuffle}, StrCat("return sub_group_shuffle(x, (get_sub_group_local_id() & ~", width - 1,
                          "u) | lane);")},
      {{kShuffleXor}, "return sub_group_shuffle_xor(x, mask);"},
      {{kBallot}, StrCat("\n  u32 votes = (u32)vote << get_sub_group_local_id() % ", width, ";",
                         "\n  for (u32 mask = 1; mask < ", width, "; mask *= 2) ",
                         "votes |= sub_group_shuffle_xor(votes, mask);\n  return votes;")},
  };
}

// Each works out two more bits than the result has, in integers, and whether any others are set.
Rows RoundedInSoftware() {
  return {
      {{Op::kDiv, kF32}, R"(
#ifndef XF_CONTRACT
  if (isfinite(a) && isfinite(b) && a != 0 && b != 0) {
    int high, low;
    const u64 n = (u64)(fabs(frexp(a, &high)) * 0x1p50f), d = (u64)(fabs(frexp(b, &low)) * 0x1p24f);
    const u32 q = (u32)(n / d) | (n % d != 0);
    const int scale = high - low - 26, cut = min(max(8 - (int)clz(q), -149 - scale), 28);
    const f32 size = ldexp((f32)((q + (1u << (cut - 1)) - 1 + (q >> cut & 1)) >> cut), scale + cut);
    return signbit(a) == signbit(b) ? size : -size;
  }
#endif
  return a / b;)"},
      {{Op::kSqrt, kF32}, R"(
#ifndef XF_CONTRACT
  if (isfinite(a) && a > 0) {
    int scale;
    const f32 fraction = frexp(a, &scale), square = fraction * (scale & 1 ? 0x1p51f : 0x1p52f);
    const u64 n = (u64)square;
    u64 root = (u64)sqrt(square);
    while (root * root > n) --root;
    while ((root + 1) * (root + 1) <= n) ++root;
    return ldexp(convert_float_rte((u32)root | (root * root != n)), (scale + (scale & 1)) / 2 - 26);
  }
#endif
  return sqrt(a);)"},
  };
}
// clang-format on

}  // namespace

Dialect OpenClC(const OpenClFeatures& features, int subgroup_width) {
  const bool sized = features.shuffles == OpenClFeatures::Shuffles::kIntel;
  Dialect dialect = {
      .preamble = Preamble(features),
      .i64 = "long",
      .u32x2 = "uint2",
      .u32x4 = "uint4",
      .function = "static inline __attribute__((always_inline))",
      .global = "__global",
      .shared = "__local",
      .no_alias = "restrict",
      .kernel = StrCat("__kernel __attribute__((reqd_work_group_size($threads, 1, 1)",
                       sized ? StrCat(", intel_reqd_sub_group_size(", subgroup_width, ")") : "",
                       "))\nvoid"),
      .shared_array = "__local u8 $name[$bytes] __attribute__((aligned(16)));",
      .f64 = features.f64 ? "double" : ""};
  for (const Rows& rows :
       {Basics(), Halves(features.f16), Shuffles(features.shuffles, subgroup_width),
        features.atomics64 ? Atomics64() : Rows(),
        features.rounded_division ? Rows() : RoundedInSoftware()}) {
    dialect.definitions.insert(dialect.definitions.end(), rows.begin(), rows.end());
  }
  return dialect;
}

}  // namespace crossfuse::simt
