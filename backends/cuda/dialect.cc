#include "dialect.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace crossfuse::cuda {
namespace {

struct Definition {
  int since;  // The first architecture that has its instructions.
  absl::string_view text;
};

constexpr Definition kDefinitions[] = {
    {0, "u32 xf_thread() { return threadIdx.x; }"},
    {0, "u32 xf_block() { return blockIdx.x; }"},
    {0, "void xf_barrier() { __syncthreads(); }"},
    {0, "u32 xf_shuffle(u32 x, u32 lane) { return __shfl_sync(~0u, x, lane); }"},
    {0, "u32 xf_shuffle_xor(u32 x, u32 mask) { return __shfl_xor_sync(~0u, x, mask); }"},
    {0, "u64 xf_ballot(bool vote) { return __ballot_sync(~0u, vote); }"},
    {0, "u32 xf_mulhi_u32(u32 a, u32 b) { return __umulhi(a, b); }"},
    {0, "u64 xf_mulhi_u64(u64 a, u64 b) { return __umul64hi(a, b); }"},
    {0, "u32 xf_bits_f32(f32 x) { return __float_as_uint(x); }"},
    {0, "u64 xf_bits_f64(f64 x) { return (u64)__double_as_longlong(x); }"},
    {0, "f32 xf_from_bits_f32(u32 x) { return __uint_as_float(x); }"},
    {0, "f64 xf_from_bits_f64(u64 x) { return __longlong_as_double((i64)x); }"},

    {0, R"(void xf_prefetch(const u8* p) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(p));
})"},

    // As with any device assertion, the driver prints the message when the host next waits.
    {0, R"(void xf_abort(const char* message) {
  __threadfence_system();
  __assertfail(message, "crossfuse", 0, "a fused kernel", 1);
})"},

    {90, R"(void xf_cluster_barrier() {
  asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory");
})"},
    {90, R"(u32 xf_cluster_read(u32* word, u32 block) {
  u32 address = (u32)__cvta_generic_to_shared(word), x;
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
  return x;
})"},

    {0, R"(f32 xf_widen_f16(u16 x) {
  f32 r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x)); return r;
})"},
    {0, R"(u16 xf_narrow_f16(f32 x) {
  u16 r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r;
})"},
    {80, R"(u16 xf_narrow_bf16(f32 x) {
  u16 r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r;
})"},
    {80, R"(u32 xf_narrow_pair_f16(f32 low, f32 high) {
  u32 r; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r;
})"},
    {80, R"(u32 xf_narrow_pair_bf16(f32 low, f32 high) {
  u32 r; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r;
})"},
    // Only this conversion gives 0 for NaN; those from f64 and to i64 give the lowest integer.
    {0, R"(i32 xf_to_i32_f32(f32 x) {
  i32 r; asm("cvt.rzi.s32.f32 %0, %1;" : "=r"(r) : "f"(x)); return r;
})"},
    {0, R"(f32 xf_rough_reciprocal_f32(f32 x) {
  f32 r; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r;
})"},
    {80, R"(f32 xf_min_f32(f32 a, f32 b) {
  f32 r; asm("min.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;
})"},
    {80, R"(f32 xf_max_f32(f32 a, f32 b) {
  f32 r; asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;
})"},

    {0, "u32 xf_compare_swap_u32(u32* p, u32 old, u32 x) { return atomicCAS(p, old, x); }"},
    {0, "u64 xf_compare_swap_u64(u64* p, u64 old, u64 x) { return atomicCAS(p, old, x); }"},
    {0, "void xf_atomic_sum_i32(i32* p, i32 x) { atomicAdd((u32*)p, (u32)x); }"},
    {0, "void xf_atomic_sum_i64(i64* p, i64 x) { atomicAdd((u64*)p, (u64)x); }"},
    {0, "void xf_atomic_min_i32(i32* p, i32 x) { atomicMin(p, x); }"},
    {0, "void xf_atomic_min_i64(i64* p, i64 x) { atomicMin(p, x); }"},
    {0, "void xf_atomic_max_i32(i32* p, i32 x) { atomicMax(p, x); }"},
    {0, "void xf_atomic_max_i64(i64* p, i64 x) { atomicMax(p, x); }"},
    {60, "void xf_atomic_sum_f64(f64* p, f64 x) { atomicAdd(p, x); }"},
    // The instruction flushes subnormals. That cannot show when the addend is 2^-100 or more.
    {0, R"(void xf_atomic_sum_f32(f32* p, f32 x) {
  if (fabsf(x) >= 0x1p-100f) { atomicAdd(p, x); return; }
  for (u32 seen = *(volatile u32*)p, old;;) {
    const u32 sum = __float_as_uint(__uint_as_float(old = seen) + x);
    if (sum == old || (seen = atomicCAS((u32*)p, old, sum)) == old) return;
  }
})"},
    {70, R"(void xf_atomic_sum_f16(u16* p, u16 x) {
  asm volatile("red.add.noftz.f16 [%0], %1;" :: "l"(p), "h"(x) : "memory");
})"},
    {90, R"(void xf_atomic_sum_bf16(u16* p, u16 x) {
  asm volatile("red.add.noftz.bf16 [%0], %1;" :: "l"(p), "h"(x) : "memory");
})"},
};

}  // namespace

std::string CudaDialect::Preamble() const {
  return R"(typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;
typedef uint2 u32x2; typedef uint4 u32x4;
#define XF_FUNCTION static __device__ __forceinline__
#define XF_GLOBAL
#define XF_SHARED
#define XF_RESTRICT __restrict__
#define XF_NO_UNROLL _Pragma("unroll 1")
)";
}

std::string CudaDialect::KernelPrefix(absl::string_view name, int threads, int cluster) const {
  return absl::StrCat("extern \"C\" __global__ void __launch_bounds__(", threads, ") ",
                      cluster > 1 ? absl::StrCat("__cluster_dims__(", cluster, ", 1, 1) ") : "",
                      name);
}

std::string CudaDialect::DeclareShared(absl::string_view name, int64_t bytes) const {
  return absl::StrCat("__shared__ __align__(16) u8 ", name, "[", bytes, "];");
}

std::string CudaDialect::DeclareDynamicShared(absl::string_view name) const {
  return absl::StrCat("extern __shared__ __align__(16) u8 ", name, "[];");
}

std::string CudaDialect::MathFunction(absl::string_view name, DType dtype) const {
  return absl::StrCat(name, dtype == DType::kF32 ? "f" : "");
}

std::optional<std::string> CudaDialect::Function(absl::string_view name) const {
  const std::string declarator = absl::StrCat(name, "(");
  for (const Definition& definition : kDefinitions) {
    const absl::string_view after_type = definition.text.substr(definition.text.find(' ') + 1);
    if (architecture_ >= definition.since && absl::StartsWith(after_type, declarator)) {
      return absl::StrCat("XF_FUNCTION ", definition.text);
    }
  }
  return std::nullopt;
}

}  // namespace crossfuse::cuda
