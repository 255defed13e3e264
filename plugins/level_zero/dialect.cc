#include "dialect.h"

#include "absl/strings/str_cat.h"

namespace crossfuse::level_zero {
namespace {

constexpr char kPreamble[] = R"(#ifndef XF_CONTRACT
#pragma OPENCL FP_CONTRACT OFF
#endif
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#pragma OPENCL EXTENSION cl_khr_int64_extended_atomics : enable
)";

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

}  // namespace

simt::Dialect OpenClDialect(int subgroup_width) {
  using enum c::Intrinsic;
  using enum DType;
  // clang-format off
  return {
    .preamble = kPreamble,
    .i64 = "long",
    .u32x2 = "uint2",
    .u32x4 = "uint4",
    .function = "static inline __attribute__((always_inline))",
    .global = "__global",
    .shared = "__local",
    .no_alias = "restrict",
    .kernel = absl::StrCat("__kernel __attribute__((reqd_work_group_size($threads, 1, 1), ",
                           "intel_reqd_sub_group_size(", subgroup_width, ")))\nvoid"),
    .shared_array = "__local u8 $name[$bytes] __attribute__((aligned(16)));",
    .definitions = {
      // Intel's GPUs cut a group of one dimension into sub-groups of consecutive threads.
      {{kThread}, "return (u32)get_local_id(0);"},
      {{kBlock}, "return (u32)get_group_id(0);"},
      {{kBarrier}, "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"},
      {{kShuffle}, "return intel_sub_group_shuffle(x, lane);"},
      {{kShuffleXor}, "return intel_sub_group_shuffle_xor(x, mask);"},
      {{kBallot}, "return sub_group_reduce_add((u32)vote << get_sub_group_local_id());"},
      {{kMulHigh32}, "return mul_hi(a, b);"},
      {{kMulHigh64}, "return mul_hi(a, b);"},
      {{kToBits, kF32}, "return as_uint(x);"},
      {{kToBits, kF64}, "return as_ulong(x);"},
      {{kFromBits, kF32}, "return as_float(x);"},
      {{kFromBits, kF64}, "return as_double(x);"},

      {{kWidenF16}, "return (f32)as_half(x);"},
      {{kNarrowF16}, "return as_ushort(convert_half_rte(x));"},
      // An exact division takes so many registers on Arc that a variance spills. Nothing says how
      // good the estimate is, so it is refined twice.
      {{kRoughReciprocal, kF32}, R"(
  f32 r = native_recip(x);
  r = fma(fma(-x, r, 1.0f), r, r);
  return fma(fma(-x, r, 1.0f), r, r);)"},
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
      // Intel's reaches 1 when the true value is still 4 ULP short of it.
      {{Op::kErf, kF32}, "return fabs(a) > 2 ? copysign(1 - erfc(fabs(a)), a) : erf(a);"},

      {{kCompareSwap32}, "return atomic_cmpxchg(p, old, x);"},
      {{kCompareSwap64}, "return atom_cmpxchg(p, old, x);"},
      {{kAtomicSum, kI32}, "atomic_add((__global u32*)p, (u32)x);"},
      {{kAtomicSum, kI64}, "atom_add((__global u64*)p, (u64)x);"},
      {{kAtomicMin, kI32}, "atomic_min(p, x);"},
      {{kAtomicMin, kI64}, "atom_min(p, x);"},
      {{kAtomicMax, kI32}, "atomic_max(p, x);"},
      {{kAtomicMax, kI64}, "atom_max(p, x);"},
    },
  };
  // clang-format on
}

}  // namespace crossfuse::level_zero
