// The part of HIP's device language that is simulated, as text that precedes each source.
#pragma once

namespace crossfuse::hipsim {

// machine.h has the other side of the __sim_ functions. Threads never run at once, so an atomic
// operation is a plain one.
inline constexpr char kPrelude[] = R"(
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define asm(...)
#define __SIM_UNCHECKED __attribute__((no_sanitize("thread")))

struct __sim_index { unsigned x, y, z; };
extern "C" {
__sim_index __sim_thread(), __sim_block();
void* __sim_shared(int array, unsigned long bytes, unsigned long alignment);
unsigned long long __sim_meet(int meeting, unsigned value, unsigned argument, void* frame);
void __sim_enter(void* frame);
void __sim_trap();
unsigned long __sim_begin_line();
unsigned long __sim_append(unsigned long line, const char* text, unsigned long bytes, unsigned last);
}
#define threadIdx __sim_thread()
#define blockIdx __sim_block()

#define __SIM_MEET(...) __sim_meet(__VA_ARGS__, __builtin_frame_address(0))
static void __syncthreads() { __SIM_MEET(0, 0, 0); }
static void __builtin_amdgcn_wave_barrier() { __SIM_MEET(1, 0, 0); }
static int __shfl(int x, int lane) { return __SIM_MEET(2, x, lane); }
static int __shfl_xor(int x, int mask) { return __SIM_MEET(3, x, mask); }
static unsigned long long __ballot(int vote) { return __SIM_MEET(4, vote != 0, 0); }
#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_sched_barrier(mask)
static void __threadfence_system() {}
#define __builtin_trap __sim_trap
#define __ockl_fprintf_stderr_begin __sim_begin_line
#define __ockl_fprintf_append_string_n __sim_append

template <class T> static T atomicCAS(T* p, T expected, T x) {
  const T old = *p;
  *p = old == expected ? x : old;
  return old;
}
#define __SIM_ATOMIC(name, result) \
  template <class T> static T __sim_##name(T* p, T x) { const T old = *p; *p = result; return old; }
__SIM_ATOMIC(add, old + x) __SIM_ATOMIC(min, x < old ? x : old) __SIM_ATOMIC(max, x > old ? x : old)
#define __hip_atomic_fetch_add(p, x, ...) __sim_add(p, x)
#define __hip_atomic_fetch_min(p, x, ...) __sim_min(p, x)
#define __hip_atomic_fetch_max(p, x, ...) __sim_max(p, x)

#define __SIM_MATH1(F) extern "C" float F##f(float) noexcept; extern "C" double F(double) noexcept;
#define __SIM_MATH2(F) \
  extern "C" float F##f(float, float) noexcept; extern "C" double F(double, double) noexcept;
__SIM_MATH1(fabs) __SIM_MATH1(floor) __SIM_MATH1(ceil) __SIM_MATH1(trunc) __SIM_MATH1(rint)
__SIM_MATH1(sqrt) __SIM_MATH1(exp) __SIM_MATH1(exp2) __SIM_MATH1(expm1) __SIM_MATH1(log)
__SIM_MATH1(log2) __SIM_MATH1(log10) __SIM_MATH1(log1p) __SIM_MATH1(sin) __SIM_MATH1(cos)
__SIM_MATH1(tan) __SIM_MATH1(asin) __SIM_MATH1(acos) __SIM_MATH1(atan) __SIM_MATH1(sinh)
__SIM_MATH1(cosh) __SIM_MATH1(tanh) __SIM_MATH1(asinh) __SIM_MATH1(acosh) __SIM_MATH1(atanh)
__SIM_MATH1(erf) __SIM_MATH1(erfc) __SIM_MATH1(lgamma) __SIM_MATH2(fmod) __SIM_MATH2(pow)
__SIM_MATH2(atan2) __SIM_MATH2(hypot) __SIM_MATH2(fmin) __SIM_MATH2(fmax)
extern "C" float fmaf(float, float, float) noexcept;
extern "C" double fma(double, double, double) noexcept;
static float rsqrtf(float x) { return 1 / sqrt(x); }
static double rsqrt(double x) { return 1 / sqrt(x); }
static float __builtin_amdgcn_rcpf(float x) { return 1 / x; }
// As inexact as the instruction may be: an ULP out either way, and zero for a subnormal.
static float __builtin_amdgcn_sqrtf(float x) {
  const float root = sqrtf(fabsf(x) < 0x1p-126f ? 0 * x : x);
  const unsigned error = root > 0 && root < __builtin_inff() ? __builtin_bit_cast(unsigned, x) % 3 - 1 : 0;
  return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, root) + error);
}

// matrix.h has the other side. Each architecture has only its own instructions.
struct __sim_matrix_call { int family, a_type, b_type, k, modifiers; const void *a, *b; void* d; };
enum { __sim_f16, __sim_bf16, __sim_f32, __sim_xf32, __sim_f64, __sim_i8, __sim_u8 };
extern "C" void __sim_multiply(const __sim_matrix_call* call, void* frame);
template <class T, int n> using __sim_vector = T __attribute__((ext_vector_type(n)));
#define __SIM_V(T, n) __sim_vector<T, n>
#define __SIM_MULTIPLY(...) { \
  const __sim_matrix_call call = {__VA_ARGS__, &a, &b, &d}; \
  __sim_multiply(&call, __builtin_frame_address(0)); \
  return d; }
#define __SIM_MFMA(name, family, type, k, A, D) __SIM_UNCHECKED static __SIM_V(D, 4) \
  __builtin_amdgcn_mfma_##name(A a, A b, __SIM_V(D, 4) d, int cbsz, int abid, int blgp) \
  __SIM_MULTIPLY(family, type, type, k, cbsz | abid | blgp)
#define __SIM_CDNA(family) \
  __SIM_MFMA(f32_16x16x16f16, family, __sim_f16, 16, __SIM_V(_Float16, 4), float) \
  __SIM_MFMA(f32_16x16x16bf16_1k, family, __sim_bf16, 16, __SIM_V(short, 4), float) \
  __SIM_MFMA(f32_16x16x4f32, family, __sim_f32, 4, float, float) \
  __SIM_MFMA(f64_16x16x4f64, family, __sim_f64, 4, double, double)
#define __SIM_WMMA(name, family, type, A) __SIM_UNCHECKED static __SIM_V(float, 8) \
  __builtin_amdgcn_wmma_f32_16x16x16_##name(A a, A b, __SIM_V(float, 8) d) \
  __SIM_MULTIPLY(family, type, type, 16, 0)
#define __SIM_RDNA(suffix, family, n) \
  __SIM_WMMA(f16_##suffix, family, __sim_f16, __SIM_V(_Float16, n)) \
  __SIM_WMMA(bf16_##suffix, family, __sim_bf16, __SIM_V(short, n)) \
  __SIM_UNCHECKED static __SIM_V(int, 8) __builtin_amdgcn_wmma_i32_16x16x16_iu8_##suffix( \
    bool a_signed, __SIM_V(int, n / 4) a, bool b_signed, __SIM_V(int, n / 4) b, __SIM_V(int, 8) d, \
    bool clamp) __SIM_MULTIPLY(family, __sim_u8 - a_signed, __sim_u8 - b_signed, 16, clamp)
#if defined(__gfx90a__)
__SIM_CDNA(0) __SIM_MFMA(i32_16x16x16i8, 0, __sim_i8, 16, int, int)
#elif defined(__gfx942__)
__SIM_CDNA(1) __SIM_MFMA(i32_16x16x32_i8, 1, __sim_i8, 32, long, int)
__SIM_MFMA(f32_16x16x8_xf32, 1, __sim_xf32, 8, __SIM_V(float, 2), float)
#elif defined(__gfx1100__)
__SIM_RDNA(w32, 2, 16)
#elif defined(__gfx1201__)
__SIM_RDNA(w32_gfx12, 3, 8)
#endif

// Parameters lie in one buffer, each aligned to its size. Clang evaluates arguments in order.
template <class T> __SIM_UNCHECKED static T __sim_take(const char* buffer, unsigned& at) {
  at = (at + sizeof(T) - 1) / sizeof(T) * sizeof(T) + sizeof(T);
  return *(const T*)(buffer + at - sizeof(T));
}
template <class... T> static void __sim_call(void (*kernel)(T...), const char* buffer) {
  unsigned at = 0;
  __sim_enter(__builtin_frame_address(0));
  kernel(__sim_take<T>(buffer, at)...);
}
template <class... T> constexpr unsigned __sim_bytes(void (*)(T...)) {
  const unsigned sizes[] = {1, sizeof(T)...};
  unsigned at = 0;
  for (int i = 1; i <= sizeof...(T); ++i) at = (at + sizes[i] - 1) / sizes[i] * sizes[i] + sizes[i];
  return at;
}
struct __sim_kernel { void (*run)(const char*); unsigned parameter_bytes, max_threads; };
#define __SIM_KERNEL(name, threads) extern "C" const __sim_kernel __sim_kernel_##name = \
  {[](const char* buffer) { __sim_call(name, buffer); }, __sim_bytes(name), threads};
#line 1
)";

}  // namespace crossfuse::hipsim
