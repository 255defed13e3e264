// Kernels whose threads work together.

#include <algorithm>
#include <numeric>

#include "simulators/cuda/harness.h"

namespace crossfuse::cudasim {
namespace {

using Threads = SimulatorTest;
using Ints = std::vector<int>;

Ints Scrambled(int count) {
  Ints values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<int>(i * 2654435761u >> 20) - 2048;
  return values;
}

TEST_F(Threads, CubReducesAndScans) {
  const char* const source = R"(
    #include <cub/block/block_reduce.cuh>
    #include <cub/block/block_scan.cuh>
    template <typename T, cub::BlockReduceAlgorithm kReduce, cub::BlockScanAlgorithm kScan>
    __device__ void Both(const int* in, int* sums, int* scans) {
      using Reduce = cub::BlockReduce<T, 200, kReduce>;
      using Scan = cub::BlockScan<T, 200, kScan>;
      __shared__ typename Reduce::TempStorage reduce;
      __shared__ typename Scan::TempStorage scan;
      // A raking scan reads its padding, and drops what it finds.
      for (int at = threadIdx.x; at < sizeof(scan); at += 200) ((char*)&scan)[at] = 0;
      __syncthreads();
      const int i = blockIdx.x * 200 + threadIdx.x;
      T value = in[i];
      const T sum = Reduce(reduce).Sum(value);
      if (threadIdx.x == 0) sums[blockIdx.x] = sum;
      Scan(scan).InclusiveSum(value, value);
      scans[i] = value;
    }
    KERNEL ints(const int* in, int* sums, int* scans) {
      Both<int, cub::BLOCK_REDUCE_WARP_REDUCTIONS, cub::BLOCK_SCAN_RAKING>(in, sums, scans);
    }
    KERNEL floats(const int* in, int* sums, int* scans) {
      Both<float, cub::BLOCK_REDUCE_RAKING, cub::BLOCK_SCAN_RAKING_MEMOIZE>(in, sums, scans);
    }
    KERNEL doubles(const int* in, int* sums, int* scans) {
      Both<double, cub::BLOCK_REDUCE_WARP_REDUCTIONS, cub::BLOCK_SCAN_RAKING>(in, sums, scans);
    })";
  const Ints in = Scrambled(600);
  Ints scans(600);
  for (int at = 0; at < 600; at += 200) std::partial_sum(&in[at], &in[at] + 200, &scans[at]);
  for (const char* name : {"ints", "floats", "doubles"}) {
    const CUdeviceptr sums_out = Allocate<int>(3), scans_out = Allocate<int>(600);
    ASSERT_CU(Launch(Load(source, name), {3, 200}, Upload(in), sums_out, scans_out));
    EXPECT_EQ(Download<int>(sums_out, 3), (Ints{scans[199], scans[399], scans[599]})) << name;
    EXPECT_EQ(Download<int>(scans_out, 600), scans) << name;
  }
}

const char* const kSource = R"(
  KERNEL transpose(const int* in, int* out, int rows, int columns) {
    __shared__ int tile[32][33];
    for (int j = threadIdx.y; j < 32; j += blockDim.y) {
      const int r = blockIdx.y * 32 + j, c = blockIdx.x * 32 + threadIdx.x;
      if (r < rows && c < columns) tile[j][threadIdx.x] = in[r * columns + c];
    }
    __syncthreads();
    for (int j = threadIdx.y; j < 32; j += blockDim.y) {
      const int r = blockIdx.y * 32 + threadIdx.x, c = blockIdx.x * 32 + j;
      if (r < rows && c < columns) out[c * rows + r] = tile[threadIdx.x][j];
    }
  }

  KERNEL atomics(int* i, float* f, double* d, unsigned long long* l, unsigned* halves) {
    const int t = blockIdx.x * blockDim.x + threadIdx.x;
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    atomicAdd(&count, 1);
    __syncthreads();
    atomicAdd(&i[0], count);
    atomicMin(&i[1], -t);
    atomicMax(&i[2], t);
    atomicXor(&i[3], t + 1);
    atomicOr(&i[4], t);
    atomicInc((unsigned*)&i[5], 99);
    atomicDec((unsigned*)&i[6], 99);
    while (atomicCAS(&i[7], 0, 1) != 0) {}
    *(volatile int*)&i[8] += 2;
    __threadfence();
    atomicExch(&i[7], 0);
    atomicAdd(f, 0.5f);
    atomicAdd(d, 0.25);
    atomicAdd(l, 1ull << 33);
    asm volatile("red.global.add.noftz.f16x2 [%0], %1;" ::"l"(halves), "r"(0x40003c00));
  }

  __device__ __noinline__ int Steps(int n, int* also) {
    int steps = 0;
    for (; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
    *also = steps;
    return steps;
  }
  KERNEL diverge(int* out) {
    extern __shared__ int shared[];
    const int t = threadIdx.x;
    int local[4] = {};
    int* const places[] = {&local[t % 4], &shared[t], &out[t]};
    int sum = Steps(t + 1, places[t % 3]);
    sum += *places[t % 3];
    for (int d = 16; d > 0; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);
    out[t] = sum;
  }

  KERNEL collectives(int* out) {
    const int t = threadIdx.x;
    out += t * 10;
    out[0] = __ballot_sync(~0u, t % 3 == 0);
    out[1] = __all_sync(~0u, t < 40) + 2 * __any_sync(~0u, t == 40);
    out[2] = __shfl_up_sync(~0u, t, 3, 8);
    out[3] = __shfl_down_sync(~0u, t, 3, 8);
    out[4] = __match_any_sync(~0u, t / 4);
    if (t & 16) {
      out[5] = __shfl_sync(0xffff0000, t, 1, 16);
      __syncwarp();
    } else {
      out[5] = -__shfl_sync(0x0000ffff, t, 2, 16);
      __syncwarp();
    }
    out[6] = __syncthreads_count(t % 5 == 0);
    out[7] = __syncthreads_and(t < 64) + 2 * __syncthreads_and(t < 63);
    out[8] = __syncthreads_or(t == 63);
    if (t >= 50) return;
    out[9] = __syncthreads_count(1);
  }

  // The lanes that come first in the code wait in the vote while the others do other work.
  KERNEL interrupted_vote(int* out, float x) {
    asm volatile("{.reg.pred p, q; .reg.f32 f; .reg.b32 r;"
                 "setp.lt.u32 p, %1, 16; mov.b32 r, 0; @p bra LATE;"
                 "VOTE: vote.sync.ballot.b32 r, !p, -1; bra DONE;"
                 "LATE: add.ftz.f32 f, %2, %2; setp.eq.f32 q, f, f; @q bra VOTE;"
                 "DONE: mov.b32 %0, r;}"
                 : "=r"(out[threadIdx.x]) : "r"(threadIdx.x), "f"(x));
  }

  KERNEL grid_barrier(int* arrived, int* out) {
    if (threadIdx.x == 0) {
      atomicAdd(arrived, 1);
      while (*(volatile int*)arrived < gridDim.x) {}
    }
    __syncthreads();
    out[blockIdx.x] = *(volatile int*)arrived;
  })";

TEST_F(Threads, TransposeThroughSharedMemory) {
  int rows = 45, columns = 70;
  const Ints values = Scrambled(rows * columns);
  CUdeviceptr in = Upload(values), out = Allocate<int>(values.size());
  void* arguments[] = {&in, &out, &rows, &columns};
  ASSERT_CU(cuLaunchKernel(Load(kSource, "transpose"), 3, 2, 1, 32, 8, 1, 0, nullptr, arguments,
                           nullptr));
  Ints expected(values.size());
  for (int i = 0; i < rows * columns; ++i) expected[i % columns * rows + i / columns] = values[i];
  EXPECT_EQ(Download<int>(out, values.size()), expected);
}

TEST_F(Threads, AtomicsAndASpinLock) {
  const CUdeviceptr i = Upload(Ints(9)), f = Upload<float>({0}), d = Upload<double>({0}),
                    l = Upload<uint64_t>({0}), halves = Upload<uint32_t>({0});
  ASSERT_CU(Launch(Load(kSource, "atomics"), {4, 64}, i, f, d, l, halves));
  EXPECT_EQ(Download<int>(i, 9), (Ints{256 * 64, -255, 255, 256, 255, 56, 44, 0, 512}));
  EXPECT_EQ(Download<float>(f, 1)[0], 128);
  EXPECT_EQ(Download<double>(d, 1)[0], 64);
  EXPECT_EQ(Download<uint64_t>(l, 1)[0], uint64_t{256} << 33);
  EXPECT_EQ(Download<uint32_t>(halves, 1)[0], 0x60005c00);  // 512 and 256.
}

TEST_F(Threads, ReconvergeAfterDivergentCallsWithGenericPointers) {
  const CUdeviceptr out = Allocate<int>(64);
  ASSERT_CU(Launch(Load(kSource, "diverge"), {1, 64, 256}, out));
  int sums[2] = {};
  for (int t = 0; t < 64; ++t) {
    for (int n = t + 1; n != 1; n = n % 2 ? 3 * n + 1 : n / 2) sums[t / 32] += 2;
  }
  Ints expected(64, sums[1]);
  std::fill_n(expected.begin(), 32, sums[0]);
  EXPECT_EQ(Download<int>(out, 64), expected);
}

TEST_F(Threads, ShufflesVotesAndCountingBarriers) {
  const CUdeviceptr out = Allocate<int>(640);
  ASSERT_CU(Launch(Load(kSource, "collectives"), {1, 64}, out));
  Ints expected;
  for (int t = 0; t < 64; ++t) {
    expected.insert(expected.end(),
                    {static_cast<int>(t < 32 ? 0x49249249 : 0x92492492), t < 32 ? 1 : 2,
                     t % 8 < 3 ? t : t - 3, t % 8 > 4 ? t : t + 3, 0xf << (t & 28),
                     t & 16 ? (t & ~15) + 1 : -((t & ~15) + 2), 13, 1, 1, t < 50 ? 50 : -1});
  }
  EXPECT_EQ(Download<int>(out, 640), expected);
}

TEST_F(Threads, AWaitingVoteKeepsItsOperands) {
  const CUdeviceptr out = Allocate<int>(32);
  ASSERT_CU(Launch(Load(kSource, "interrupted_vote"), {1, 32}, out, 1.f));
  EXPECT_EQ(Download<uint32_t>(out, 32), std::vector<uint32_t>(32, 0xffff0000));
}

TEST_F(Threads, AsyncCopiesLandOnlyWhenWaitedFor) {
  if (Architecture() < 80) GTEST_SKIP() << "cp.async begins with sm_80";
  const ScopedVariable allow_races("CROSSFUSE_SIMULATE_CUDA_SANITIZE", "0");
  const CUfunction function = Load(R"(
    KERNEL pipeline(const int* in, int* out) {
      __shared__ __align__(16) volatile int s[8];
      const unsigned to = __cvta_generic_to_shared((void*)s);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.commit_group;"
                   "cp.async.ca.shared.global [%0+16], [%1+16], 16, 12; cp.async.commit_group;"
                   "cp.async.wait_group 1;" ::"r"(to), "l"(in) : "memory");
      for (int i = 0; i < 8; ++i) out[i] = s[i];
      asm volatile("cp.async.wait_all;" ::: "memory");
      for (int i = 4; i < 8; ++i) out[i + 4] = s[i];
    })",
                                   "pipeline");
  const CUdeviceptr out = Allocate<int>(12);
  ASSERT_CU(Launch(function, {}, Upload<int>({1, 2, 3, 4, 5, 6, 7}), out));
  EXPECT_EQ(Download<int>(out, 12), (Ints{1, 2, 3, 4, -1, -1, -1, -1, 5, 6, 7, 0}));
}

TEST_F(Threads, CacheHintsAndPackedArithmetic) {
  if (Architecture() < 90) GTEST_SKIP() << "most of these begin with sm_90";
  const CUfunction function = Load(R"(
    #define OP(i, text) asm volatile(text : "=r"(out[i]) : "r"(a), "r"(b), "l"(in), "l"(policy))
    KERNEL tuned(const unsigned* in, unsigned* out) {
      unsigned long long policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
      asm volatile("prefetch.global.L2::evict_last [%0];" :: "l"(in));
      unsigned a, b;
      asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v2.u32 {%0, %1}, [%2];"
                   : "=r"(a), "=r"(b) : "l"(in));
      OP(0, "ld.global.nc.L2::cache_hint.u32 %0, [%3], %4;");
      OP(1, "ld.global.L1::evict_last.u32 %0, [%3+4];");
      __stcs(out + 2, a);
      __stwb(out + 3, b);
      OP(4, "add.rn.bf16x2 %0, %1, %2;");
      OP(5, "mul.rn.bf16x2 %0, %1, %2;");
      OP(6, "fma.rn.bf16x2 %0, %1, %2, %1;");
      OP(7, "max.NaN.bf16x2 %0, %1, %2;");
      OP(8, "ex2.approx.ftz.bf16x2 %0, %1;");
      OP(9, "tanh.approx.bf16x2 %0, %1;");
      OP(10, "sub.rn.f16x2 %0, %1, %1;");
      OP(11, "set.gt.u32.bf16x2 %0, %1, %2;");
      OP(12, "redux.sync.max.u32 %0, %1, 1;");
    })",
                                   "tuned");
  const uint32_t a = 0x40003f80, b = 0xbf804040;  // The pairs (2, 1) and (-1, 3).
  const CUdeviceptr out = Allocate<uint32_t>(13);
  ASSERT_CU(Launch(function, {}, Upload<uint32_t>({a, b}), out));
  EXPECT_EQ(Download<uint32_t>(out, 13),
            (std::vector<uint32_t>{a, b, a, b, 0x3f804080, 0xc0004040, 0x00004080, 0x40004040,
                                   0x40804000, 0x3f773f43, 0, 0xffff0000, a}));
}

TEST_F(Threads, CooperativeBlocksWaitForEachOther) {
  CUdeviceptr arrived = Upload<int>({0}), out = Allocate<int>(5);
  void* arguments[] = {&arrived, &out};
  const CUfunction function = Load(kSource, "grid_barrier");
  ASSERT_CU(cuLaunchCooperativeKernel(function, 5, 1, 1, 64, 1, 1, 0, nullptr, arguments));
  EXPECT_EQ(Download<int>(out, 5), Ints(5, 5));
  EXPECT_FAULT(cuLaunchCooperativeKernel(function, 99999, 1, 1, 64, 1, 1, 0, nullptr, arguments),
               CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE, "can be resident together");
}

TEST_F(Threads, ClustersShareMemory) {
  if (Architecture() < 90) GTEST_SKIP() << "clusters begin with sm_90";
  const CUfunction function = Load(R"(
    KERNEL rotate(int* out, bool stay) {
      __shared__ int mine;
      mine = blockIdx.x;
      __cluster_barrier_arrive();
      __cluster_barrier_wait();
      const unsigned next = (__clusterRelativeBlockRank() + 1) % __clusterSizeInBlocks();
      out[blockIdx.x] = *(int*)__cluster_map_shared_rank(&mine, next);
      if (!stay) return;
      __cluster_barrier_arrive();
      __cluster_barrier_wait();
    })",
                                   "rotate");
  CUdeviceptr out = Allocate<int>(8);
  bool stay = true;
  void* arguments[] = {&out, &stay};
  CUlaunchAttribute cluster{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};
  const CUlaunchConfig config{8, 1, 1, 40, 1, 1, 0, nullptr, &cluster, 1};
  cluster.value.clusterDim = {3, 1, 1};
  EXPECT_FAULT(cuLaunchKernelEx(&config, function, arguments, nullptr),
               CUDA_ERROR_INVALID_CLUSTER_SIZE, "does not divide the grid");
  cluster.value.clusterDim = {4, 1, 1};
  ASSERT_CU(cuLaunchKernelEx(&config, function, arguments, nullptr));
  EXPECT_EQ(Download<int>(out, 8), (Ints{1, 2, 3, 0, 5, 6, 7, 4}));
  stay = false;
  ASSERT_CU(cuLaunchKernelEx(&config, function, arguments, nullptr));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS, "cluster has exited");
}

}  // namespace
}  // namespace crossfuse::cudasim
