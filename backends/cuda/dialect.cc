#include "dialect.h"

namespace crossfuse::cuda {

simt::Dialect CudaDialect(int architecture) {
  using enum c::Intrinsic;
  using enum DType;
  simt::Dialect dialect = {
      .i64 = "long long",
      .u32x2 = "uint2",
      .u32x4 = "uint4",
      .function = "static __device__ __forceinline__",
      .no_alias = "__restrict__",
      .f32_suffix = "f",
      .kernel = "extern \"C\" __global__ void __launch_bounds__($threads)",
      .cluster = "__cluster_dims__($blocks, 1, 1)",
      .shared_array = "__shared__ __align__(16) u8 $name[$bytes];",
      .dynamic_shared_array = "extern __shared__ __align__(16) u8 $name[];",
  };
  if (architecture >= 90) {
    dialect.chain =
        R"(asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");)";
  }
  // These need the instructions of that architecture or a later one.
  const auto since = [&](int first, std::initializer_list<c::Definition> rows) {
    if (architecture >= first) dialect.definitions.insert(dialect.definitions.end(), rows);
  };
  // clang-format off
  since(0, {
      {{kThread}, "return threadIdx.x;"},
      {{kBlock}, "return blockIdx.x;"},
      {{kBarrier}, "__syncthreads();"},
      {{kShuffle}, "return __shfl_sync(~0u, x, lane);"},
      {{kShuffleXor}, "return __shfl_xor_sync(~0u, x, mask);"},
      {{kBallot}, "return __ballot_sync(~0u, vote);"},
      {{kMulHigh32}, "return __umulhi(a, b);"},
      {{kMulHigh64}, "return __umul64hi(a, b);"},
      {{kToBits, kF32}, "return __float_as_uint(x);"},
      {{kToBits, kF64}, "return (u64)__double_as_longlong(x);"},
      {{kFromBits, kF32}, "return __uint_as_float(x);"},
      {{kFromBits, kF64}, "return __longlong_as_double((i64)x);"},
      {{kWidenF16}, R"(f32 r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x)); return r;)"},
      {{kNarrowF16}, R"(u16 r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r;)"},
      // Only this conversion gives 0 for NaN; those from f64 and to i64 give the lowest integer.
      {{kToI32, kF32}, R"(i32 r; asm("cvt.rzi.s32.f32 %0, %1;" : "=r"(r) : "f"(x)); return r;)"},
      {{kRoughReciprocal, kF32},
       R"(f32 r; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r;)"},
      {{kRoughExp2}, R"(f32 r; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r;)"},
      {{kPrefetch}, R"(asm volatile("prefetch.global.L2 [%0];" :: "l"(p));)"},
      // NVRTC splits a uint4 into words, and in a long block of code it fails to join them again.
      {{kLoadShared4}, R"(
  u32x4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
      : "r"((u32)__cvta_generic_to_shared(p)) : "memory");
  return v;)"},
      // As with any device assertion, the driver prints the message when the host next waits.
      {{kAbort}, R"(
  __threadfence_system();
  __assertfail(message, "crossfuse", 0, "a fused kernel", 1);)"},

      {{kCompareSwap32}, "return atomicCAS(p, old, x);"},
      {{kCompareSwap64}, "return atomicCAS(p, old, x);"},
      {{kAtomicSum, kI32}, "atomicAdd((u32*)p, (u32)x);"},
      {{kAtomicSum, kI64}, "atomicAdd((u64*)p, (u64)x);"},
      {{kAtomicMin, kI32}, "atomicMin(p, x);"},
      {{kAtomicMin, kI64}, "atomicMin(p, x);"},
      {{kAtomicMax, kI32}, "atomicMax(p, x);"},
      {{kAtomicMax, kI64}, "atomicMax(p, x);"},
      // The instruction flushes subnormals. That cannot show when the addend is 2^-100 or more.
      {{kAtomicSum, kF32}, R"(
  if (fabsf(x) >= 0x1p-100f) { atomicAdd(p, x); return; }
  for (u32 seen = *(volatile u32*)p, old;;) {
    const u32 sum = __float_as_uint(__uint_as_float(old = seen) + x);
    if (sum == old || (seen = atomicCAS((u32*)p, old, sum)) == old) return;
  })"},
  });
  since(60, {{{kAtomicSum, kF64}, "atomicAdd(p, x);"}});
  since(70, {{{kAtomicSum, kF16},
              R"(asm volatile("red.add.noftz.f16 [%0], %1;" :: "l"(p), "h"(x) : "memory");)"}});
  since(80, {
      {{kCopyAsync4}, R"(
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
      :: "r"((u32)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)),
         "r"(wanted ? 4 : 0) : "memory");)"},
      {{kCopyAsync8}, R"(
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
      :: "r"((u32)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)),
         "r"(wanted ? 8 : 0) : "memory");)"},
      {{kCopyAsync16}, R"(
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
      :: "r"((u32)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)),
         "r"(wanted ? 16 : 0) : "memory");)"},
      {{kCommitCopies}, R"(asm volatile("cp.async.commit_group;" ::: "memory");)"},
      {{kAwaitCopies}, R"(
#define XF_AWAIT(n) if (pending == n) asm volatile("cp.async.wait_group " #n ";" ::: "memory");
  XF_AWAIT(0) XF_AWAIT(1) XF_AWAIT(2) XF_AWAIT(3) XF_AWAIT(4) XF_AWAIT(5) XF_AWAIT(6))"},
      {{kLoadTiles2}, R"(
  u32x2 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
      : "=r"(v.x), "=r"(v.y) : "r"((u32)__cvta_generic_to_shared(row)) : "memory");
  return v;)"},
      {{kLoadTiles4}, R"(
  u32x4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
      : "r"((u32)__cvta_generic_to_shared(row)) : "memory");
  return v;)"},
      {{kLoadTransposed2}, R"(
  u32x2 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
      : "=r"(v.x), "=r"(v.y) : "r"((u32)__cvta_generic_to_shared(row)) : "memory");
  return v;)"},
      {{kLoadTransposed4}, R"(
  u32x4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
      : "r"((u32)__cvta_generic_to_shared(row)) : "memory");
  return v;)"},
      {{kPermuteBytes}, "return __byte_perm(a, b, order);"},
      {{kFmaPair, kF16},
       R"(asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); return c;)"},
      {{kFmaPair, kBF16},
       R"(asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); return c;)"},
      {{kRoundTF32},
       R"(u32 r; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r) : "f"(x)); return __uint_as_float(r);)"},
      {{kNarrowBF16}, R"(u16 r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r;)"},
      {{kNarrowPair, kF16},
       R"(u32 r; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r;)"},
      {{kNarrowPair, kBF16},
       R"(u32 r; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r;)"},
      {{Op::kMin, kF32},
       R"(f32 r; asm("min.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;)"},
      {{Op::kMax, kF32},
       R"(f32 r; asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;)"},
  });
  since(90, {
      {{kAtomicSum, kBF16},
       R"(asm volatile("red.add.noftz.bf16 [%0], %1;" :: "l"(p), "h"(x) : "memory");)"},
      {{kClusterBarrier},
       R"(asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory");)"},
      {{kClusterRead}, R"(
  u32 address = (u32)__cvta_generic_to_shared(p), x;
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
  return x;)"},
      {{kClusterRead2}, R"(
  u32 address = (u32)__cvta_generic_to_shared(p);
  u32x2 v;
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  asm volatile("ld.shared::cluster.v2.u32 {%0, %1}, [%2];"
               : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;)"},
      {{kClusterRead4}, R"(
  u32 address = (u32)__cvta_generic_to_shared(p);
  u32x4 v;
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address) : "memory");
  return v;)"},
  });
  // clang-format on
  return dialect;
}

}  // namespace crossfuse::cuda
