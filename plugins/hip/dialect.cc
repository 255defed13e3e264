#include "dialect.h"

#include "absl/strings/str_cat.h"

namespace crossfuse::hip {
namespace {

constexpr absl::string_view kDefinitions[] = {
    "u32 xf_thread() { return threadIdx.x; }",
    "u32 xf_block() { return blockIdx.x; }",
    "void xf_barrier() { __syncthreads(); }",
    // The default width is 64 in some releases even where waves have 32 lanes. Then it changes
    // nothing, since `lane` and `mask` are below the true width.
    "u32 xf_shuffle(u32 x, u32 lane) { return __shfl((int)x, (int)lane); }",
    "u32 xf_shuffle_xor(u32 x, u32 mask) { return __shfl_xor((int)x, (int)mask); }",
    "u64 xf_ballot(bool vote) { return __ballot(vote); }",
    "u32 xf_mulhi_u32(u32 a, u32 b) { return (u32)((u64)a * b >> 32); }",
    "u64 xf_mulhi_u64(u64 a, u64 b) { return (u64)((unsigned __int128)a * b >> 64); }",
    "u32 xf_bits_f32(f32 x) { return __builtin_bit_cast(u32, x); }",
    "u64 xf_bits_f64(f64 x) { return __builtin_bit_cast(u64, x); }",
    "f32 xf_from_bits_f32(u32 x) { return __builtin_bit_cast(f32, x); }",
    "f64 xf_from_bits_f64(u64 x) { return __builtin_bit_cast(f64, x); }",

    "f32 xf_widen_f16(u16 x) { return (f32)__builtin_bit_cast(_Float16, x); }",
    // The empty statement keeps the compiler from merging the conversion into a product before it.
    // That gives v_fma_mixlo_f16, which adds 0 and so loses the sign of a zero.
    R"(u16 xf_narrow_f16(f32 x) {
  asm("" : "+v"(x));
  return __builtin_bit_cast(u16, (_Float16)x);
})",
    // In ROCm 5 sqrtf is the bare instruction, whatever the options: it is an ULP out, and flushes
    // subnormals. The sign of a residual tells whether a neighbour is nearer.
    R"(f32 xf_sqrt_f32(f32 x) {
  const bool tiny = x < 0x1p-96f;
  const f32 y = tiny ? x * 0x1p32f : x, s = __builtin_amdgcn_sqrtf(y);
  const f32 below = xf_from_bits_f32(xf_bits_f32(s) - 1), above = xf_from_bits_f32(xf_bits_f32(s) + 1);
  const f32 root = fmaf(-above, s, y) > 0 ? above : fmaf(-below, s, y) <= 0 ? below : s;
  return (x == 0) | (x == __builtin_inff()) ? x : tiny ? root * 0x1p-16f : root;
})",
    "f32 xf_rough_reciprocal_f32(f32 x) { return __builtin_amdgcn_rcpf(x); }",

    // The kernel has to print, since the runtime may end the process at the trap. These are the
    // calls behind HIP's assert, which itself would take over 64 registers and so lower the
    // occupancy.
    R"(void xf_abort(const char* message) {
  u32 bytes = 0;
  while (message[bytes++] != 0) {}
  __threadfence_system();
  const u64 line = __ockl_fprintf_append_string_n(__ockl_fprintf_stderr_begin(),
                                                  "Assertion `%s` failed.\n", 24, 0);
  __ockl_fprintf_append_string_n(line, message, bytes, 1);
  __builtin_trap();
})",

    "u32 xf_compare_swap_u32(u32* p, u32 old, u32 x) { return atomicCAS(p, old, x); }",
    "u64 xf_compare_swap_u64(u64* p, u64 old, u64 x) { return atomicCAS(p, old, x); }",
    "void xf_atomic_sum_i32(i32* p, i32 x) { XF_ATOMIC(add, (u32*)p, (u32)x); }",
    "void xf_atomic_sum_i64(i64* p, i64 x) { XF_ATOMIC(add, (u64*)p, (u64)x); }",
    "void xf_atomic_min_i32(i32* p, i32 x) { XF_ATOMIC(min, p, x); }",
    "void xf_atomic_min_i64(i64* p, i64 x) { XF_ATOMIC(min, p, x); }",
    "void xf_atomic_max_i32(i32* p, i32 x) { XF_ATOMIC(max, p, x); }",
    "void xf_atomic_max_i64(i64* p, i64 x) { XF_ATOMIC(max, p, x); }",
    // The compiler makes these a loop where the instruction would flush subnormals.
    "void xf_atomic_sum_f32(f32* p, f32 x) { XF_ATOMIC(add, p, x); }",
    "void xf_atomic_sum_f64(f64* p, f64 x) { XF_ATOMIC(add, p, x); }",
};

}  // namespace

std::string HipDialect::Preamble() const {
  return R"(typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;
typedef u32 u32x2 __attribute__((ext_vector_type(2)));
typedef u32 u32x4 __attribute__((ext_vector_type(4)));
#define XF_FUNCTION static __device__ __forceinline__
#define XF_GLOBAL
#define XF_SHARED
#define XF_RESTRICT __restrict__
#define XF_NO_UNROLL _Pragma("unroll 1")
#define XF_ATOMIC(op, p, x) __hip_atomic_fetch_##op(p, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
)";
}

std::string HipDialect::KernelPrefix(absl::string_view name, int threads, int) const {
  return absl::StrCat("extern \"C\" __global__ void __launch_bounds__(", threads, ") ", name);
}

std::string HipDialect::DeclareShared(absl::string_view name, int64_t bytes) const {
  return absl::StrCat("__shared__ __attribute__((aligned(16))) u8 ", name, "[", bytes, "];");
}

std::string HipDialect::DeclareDynamicShared(absl::string_view name) const {
  return absl::StrCat("extern __shared__ __attribute__((aligned(16))) u8 ", name, "[];");
}

std::string HipDialect::MathFunction(absl::string_view name, DType dtype) const {
  if (name == "sqrt" && dtype == DType::kF32) return "xf_sqrt_f32";
  return absl::StrCat(name, dtype == DType::kF32 ? "f" : "");
}

std::optional<std::string> HipDialect::Function(absl::string_view name) const {
  return simt::FindFunction(kDefinitions, name);
}

}  // namespace crossfuse::hip
