#include "dialect.h"

#include "absl/strings/str_cat.h"

namespace crossfuse::level_zero {
namespace {

// Intel's GPUs cut a group of one dimension into sub-groups of consecutive threads.
constexpr absl::string_view kDefinitions[] = {
    "u32 xf_thread() { return (u32)get_local_id(0); }",
    "u32 xf_block() { return (u32)get_group_id(0); }",
    "void xf_barrier() { barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); }",
    "u32 xf_shuffle(u32 x, u32 lane) { return intel_sub_group_shuffle(x, lane); }",
    "u32 xf_shuffle_xor(u32 x, u32 mask) { return intel_sub_group_shuffle_xor(x, mask); }",
    R"(u64 xf_ballot(bool vote) {
  return sub_group_reduce_add((u32)vote << get_sub_group_local_id());
})",
    "u32 xf_mulhi_u32(u32 a, u32 b) { return mul_hi(a, b); }",
    "u64 xf_mulhi_u64(u64 a, u64 b) { return mul_hi(a, b); }",
    "u32 xf_bits_f32(f32 x) { return as_uint(x); }",
    "u64 xf_bits_f64(f64 x) { return as_ulong(x); }",
    "f32 xf_from_bits_f32(u32 x) { return as_float(x); }",
    "f64 xf_from_bits_f64(u64 x) { return as_double(x); }",

    "f32 xf_widen_f16(u16 x) { return (f32)as_half(x); }",
    "u16 xf_narrow_f16(f32 x) { return as_ushort(convert_half_rte(x)); }",
    // An exact division takes so many registers on Arc that a variance spills. Nothing says how
    // good the estimate is, so it is refined twice.
    R"(f32 xf_rough_reciprocal_f32(f32 x) {
  f32 r = native_recip(x);
  r = fma(fma(-x, r, 1.0f), r, r);
  return fma(fma(-x, r, 1.0f), r, r);
})",
    // OpenCL allows more error than Crossfuse does, and these of Intel's are 3 or 4 ULP out. The
    // polynomial is a fit to (tanh(x) / x - 1) / x^2 that gives a result within 1 ULP.
    R"(f32 xf_tanh_f32(f32 x) {
  if (fabs(x) > 1) return copysign(1 - 2 / (exp(2 * fabs(x)) + 1), x);
  const f32 u = x * x;
  f32 p = fma(fma(fma(-0.0003592021f, u, 0.0023038774f), u, -0.0079493495f), u, 0.021488665f);
  p = fma(fma(fma(p, u, -0.0538804f), u, 0.13332352f), u, -0.33333296f);
  return copysign(fma(p * u, x, x), x);
})",
    // Intel's reaches 1 when the true value is still 4 ULP short of it.
    "f32 xf_erf_f32(f32 x) { return fabs(x) > 2 ? copysign(1 - erfc(fabs(x)), x) : erf(x); }",
    // sin(x + quarters * pi / 2), by Taylor series after a reduction with three parts of pi / 2.
    R"(f64 xf_turned_sine(f64 x, i32 quarters) {
  const f64 k = rint(x * 0.6366197723675814);
  const f64 rough = fma(-k, 6.123233995736766e-17, fma(-k, 1.5707963267948966, x));
  const f64 r = fma(k, 1.4973849048591698e-33, rough), u = r * r;
  const i32 q = (i32)k + quarters;
  f64 s = fma(fma(u, 1.0 / 355687428096000, -1.0 / 1307674368000), u, 1.0 / 6227020800);
  s = fma(fma(fma(s, u, -1.0 / 39916800), u, 1.0 / 362880), u, -1.0 / 5040);
  s = fma(fma(fma(s, u, 1.0 / 120), u, -1.0 / 6) * u, r, r);
  f64 c = fma(fma(u, 1.0 / 20922789888000, -1.0 / 87178291200), u, 1.0 / 479001600);
  c = fma(fma(fma(c, u, -1.0 / 3628800), u, 1.0 / 40320), u, -1.0 / 720);
  c = fma(fma(fma(c, u, 1.0 / 24), u, -0.5), u, 1.0);
  return (q & 2 ? -1 : 1) * (q & 1 ? c : s);
})",
    "f64 xf_sin_f64(f64 x) { return x != 0 && fabs(x) < 1e9 ? xf_turned_sine(x, 0) : sin(x); }",
    "f64 xf_cos_f64(f64 x) { return fabs(x) < 1e9 ? xf_turned_sine(x, 1) : cos(x); }",

    R"(u32 xf_compare_swap_u32(__global u32* p, u32 old, u32 x) {
  return atomic_cmpxchg(p, old, x);
})",
    R"(u64 xf_compare_swap_u64(__global u64* p, u64 old, u64 x) {
  return atom_cmpxchg(p, old, x);
})",
    "void xf_atomic_sum_i32(__global i32* p, i32 x) { atomic_add((__global u32*)p, (u32)x); }",
    "void xf_atomic_sum_i64(__global i64* p, i64 x) { atom_add((__global u64*)p, (u64)x); }",
    "void xf_atomic_min_i32(__global i32* p, i32 x) { atomic_min(p, x); }",
    "void xf_atomic_min_i64(__global i64* p, i64 x) { atom_min(p, x); }",
    "void xf_atomic_max_i32(__global i32* p, i32 x) { atomic_max(p, x); }",
    "void xf_atomic_max_i64(__global i64* p, i64 x) { atom_max(p, x); }",
};

}  // namespace

std::string OpenClDialect::Preamble() const {
  return R"(#ifndef XF_CONTRACT
#pragma OPENCL FP_CONTRACT OFF
#endif
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#pragma OPENCL EXTENSION cl_khr_int64_extended_atomics : enable
typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;
typedef float f32; typedef double f64; typedef uint2 u32x2; typedef uint4 u32x4;
#define XF_FUNCTION static inline __attribute__((always_inline))
#define XF_GLOBAL __global
#define XF_SHARED __local
#define XF_RESTRICT restrict
#define XF_NO_UNROLL _Pragma("unroll 1")
)";
}

std::string OpenClDialect::KernelPrefix(absl::string_view name, int threads, int) const {
  return absl::StrCat("__kernel __attribute__((reqd_work_group_size(", threads,
                      ", 1, 1), intel_reqd_sub_group_size(", subgroup_width_, ")))\nvoid ", name);
}

std::string OpenClDialect::DeclareShared(absl::string_view name, int64_t bytes) const {
  return absl::StrCat("__local u8 ", name, "[", bytes, "] __attribute__((aligned(16)));");
}

std::string OpenClDialect::DeclareDynamicShared(absl::string_view name) const {
  return absl::StrCat("__local u8* const ", name, " = (__local u8*)dynamic_shared;");
}

// The driver aligns the array as its type needs.
std::optional<std::string> OpenClDialect::DynamicSharedParameter() const {
  return "__local u32x4* dynamic_shared";
}

std::string OpenClDialect::MathFunction(absl::string_view name, DType dtype) const {
  const std::string own = absl::StrCat("xf_", name, "_", Name(dtype));
  return Function(own) ? own : std::string(name);
}

std::optional<std::string> OpenClDialect::Function(absl::string_view name) const {
  return simt::FindFunction(kDefinitions, name);
}

}  // namespace crossfuse::level_zero
