#include "dialect.h"

namespace crossfuse::hip {

simt::Dialect HipDialect() {
  using enum c::Intrinsic;
  using enum DType;
  // clang-format off
  return {
    .preamble = "#define XF_ATOMIC(op, p, x) "
                "__hip_atomic_fetch_##op(p, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)\n",
    .i64 = "long long",
    .u32x2 = "u32 __attribute__((ext_vector_type(2)))",
    .u32x4 = "u32 __attribute__((ext_vector_type(4)))",
    .function = "static __device__ __forceinline__",
    .no_alias = "__restrict__",
    .f32_suffix = "f",
    .kernel = "extern \"C\" __global__ void __launch_bounds__($threads)",
    .shared_array = "__shared__ __attribute__((aligned(16))) u8 $name[$bytes];",
    .dynamic_shared_array = "extern __shared__ __attribute__((aligned(16))) u8 $name[];",
    .definitions = {
      {{kThread}, "return threadIdx.x;"},
      {{kBlock}, "return blockIdx.x;"},
      {{kBarrier}, "__syncthreads();"},
      // The default width is 64 in some releases even where waves have 32 lanes. Then it changes
      // nothing, since `lane` and `mask` are below the true width.
      {{kShuffle}, "return __shfl((int)x, (int)lane);"},
      {{kShuffleXor}, "return __shfl_xor((int)x, (int)mask);"},
      {{kBallot}, "return __ballot(vote);"},
      {{kMulHigh32}, "return (u32)((u64)a * b >> 32);"},
      {{kMulHigh64}, "return (u64)((unsigned __int128)a * b >> 64);"},
      {{kToBits, kF32}, "return __builtin_bit_cast(u32, x);"},
      {{kToBits, kF64}, "return __builtin_bit_cast(u64, x);"},
      {{kFromBits, kF32}, "return __builtin_bit_cast(f32, x);"},
      {{kFromBits, kF64}, "return __builtin_bit_cast(f64, x);"},

      {{kWidenF16}, "return (f32)__builtin_bit_cast(_Float16, x);"},
      // The empty statement keeps the compiler from merging the conversion into a product before
      // it. That gives v_fma_mixlo_f16, which adds 0 and so loses the sign of a zero.
      {{kNarrowF16}, R"(asm("" : "+v"(x)); return __builtin_bit_cast(u16, (_Float16)x);)"},
      // In ROCm 5 sqrtf is the bare instruction, whatever the options: it is an ULP out, and
      // flushes subnormals. The sign of a residual tells whether a neighbour is nearer.
      {{Op::kSqrt, kF32}, R"(
  const bool tiny = a < 0x1p-96f;
  const f32 y = tiny ? a * 0x1p32f : a, s = __builtin_amdgcn_sqrtf(y);
  const f32 below = xf_from_bits_f32(xf_bits_f32(s) - 1);
  const f32 above = xf_from_bits_f32(xf_bits_f32(s) + 1);
  const f32 root = fmaf(-above, s, y) > 0 ? above : fmaf(-below, s, y) <= 0 ? below : s;
  return (a == 0) | (a == __builtin_inff()) ? a : tiny ? root * 0x1p-16f : root;)",
       {{kToBits, kF32}, {kFromBits, kF32}}},
      // The compiler sinks a sum to the block that stores it, and keeps all its terms until then.
      {{kPin, kF32}, R"(asm volatile("" : "+v"(x)); return x;)"},
      {{kPin, kF64}, R"(asm volatile("" : "+v"(x)); return x;)"},
      {{kRoughReciprocal, kF32}, "return __builtin_amdgcn_rcpf(x);"},
      // To nearest, with ties away from zero. A NaN keeps a bit that the matrix unit sees.
      {{kRoundTF32}, R"(
  const u32 bits = __builtin_bit_cast(u32, x);
  return __builtin_bit_cast(f32, (x != x ? bits | 0x400000 : bits + 0x1000) & ~0x1fffu);)"},

      // The kernel has to print, since the runtime may end the process at the trap. These are the
      // calls behind HIP's assert, which itself would take over 64 registers and so lower the
      // occupancy.
      {{kAbort}, R"(
  u32 bytes = 0;
  while (message[bytes++] != 0) {}
  __threadfence_system();
  const u64 line = __ockl_fprintf_append_string_n(__ockl_fprintf_stderr_begin(),
                                                  "Assertion `%s` failed.\n", 24, 0);
  __ockl_fprintf_append_string_n(line, message, bytes, 1);
  __builtin_trap();)"},

      {{kCompareSwap32}, "return atomicCAS(p, old, x);"},
      {{kCompareSwap64}, "return atomicCAS(p, old, x);"},
      {{kAtomicSum, kI32}, "XF_ATOMIC(add, (u32*)p, (u32)x);"},
      {{kAtomicSum, kI64}, "XF_ATOMIC(add, (u64*)p, (u64)x);"},
      {{kAtomicMin, kI32}, "XF_ATOMIC(min, p, x);"},
      {{kAtomicMin, kI64}, "XF_ATOMIC(min, p, x);"},
      {{kAtomicMax, kI32}, "XF_ATOMIC(max, p, x);"},
      {{kAtomicMax, kI64}, "XF_ATOMIC(max, p, x);"},
      // The compiler makes these a loop where the instruction would flush subnormals.
      {{kAtomicSum, kF32}, "XF_ATOMIC(add, p, x);"},
      {{kAtomicSum, kF64}, "XF_ATOMIC(add, p, x);"},
    },
  };
  // clang-format on
}

}  // namespace crossfuse::hip
