// Races, uninitialized reads and the order of blocks. Each kernel is right as it stands, and its
// last argument plants one fault.

#include <algorithm>
#include <numeric>

#include "simulators/cuda/harness.h"

namespace crossfuse::cudasim {
namespace {

const char* const kSource = R"(
  #define T threadIdx.x
  #define ORDER asm volatile("" ::: "memory")

  KERNEL exchange(int* out, int fault) {
    __shared__ int s[64];
    if (fault != 1 || T != 40) s[T] = T;
    if (fault != 2) __syncthreads(); else ORDER;
    out[T] = s[fault == 2 ? T % 32 : 63 - T];
    if (fault != 3) __syncthreads(); else __syncwarp();
    s[T] = 0;
    ORDER;
  }
  KERNEL broadcast(int* out, int fault) {
    __shared__ int s;
    s = fault == 1 ? T / 32 : fault == 2 ? T : 7;
    __syncthreads();
    out[T] = s;
    if (fault != 3) __syncthreads(); else __syncwarp();
    if (T == 0) s = 1;
    ORDER;
  }
  KERNEL within_warp(int* out, int fault) {
    __shared__ char s[64];
    s[T] = T;
    if (fault != 1) __syncwarp(T & 16 ? 0xffff0000 : 0xffff); else ORDER;
    out[T] = s[T ^ (fault == 2 ? 16 : 1)];
  }
  KERNEL producer(int* out, int fault) {
    __shared__ int s[2];
    if (T == 0) s[0] = s[1] = 1;
    if (T < 32) asm volatile("bar.arrive 1, 64;" ::: "memory");
    if (T == 0 && fault) s[1] = 2;
    if (T >= 32) asm volatile("bar.sync 1, 64;" ::: "memory");
    if (T >= 32) out[T] = s[T % 2];
  }
  KERNEL async_copy(int* out, int fault) {
    __shared__ int s[64];
    out[T] = T;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                 ::"r"((unsigned)__cvta_generic_to_shared(s + T)), "l"(out + T) : "memory");
    if (fault == 1) __syncthreads();
    if (fault != 2) asm volatile("cp.async.wait_all;" ::: "memory");
    if (fault != 1) __syncthreads();
    out[T] = s[T % 32];
  }
  KERNEL __cluster_dims__(4, 1, 1) cluster(int* out, int fault) {
    __shared__ int s;
    if (T == 0) s = blockIdx.x;
    if (fault == 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    else if (fault != 2) __cluster_barrier_arrive();
    if (fault != 2) __cluster_barrier_wait();
    if (blockIdx.x == 0) out[T] = *(int*)__cluster_map_shared_rank(&s, 1 + T % 2);
    if (fault == 3 && blockIdx.x == 2 && T == 0) s = 0;
    if (fault == 4 && blockIdx.x == 2) return;
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  __device__ unsigned finished;
  KERNEL last_block(int* out, int fault) {
    __shared__ bool last;
    if (T == 32) out[blockIdx.x] = 1;
    if (fault != 1) __syncthreads();
    if (T == 0) {
      if (fault == 2) __threadfence_block(); else if (fault != 3) __threadfence();
      last = atomicInc(&finished, gridDim.x - 1) == gridDim.x - 1;
      if (fault != 4) __threadfence();
    }
    __syncthreads();
    if (last && T < gridDim.x) out[T + 8] = fault == 5 ? __ldg(out + T) : out[T];
  }
  KERNEL release_acquire(int* out, int fault) {
    if (T != 0) return;
    out[blockIdx.x] = 1;
    unsigned turn;
    if (fault) asm volatile("atom.relaxed.gpu.inc.u32 %0, [%1], 3;"
                            : "=r"(turn) : "l"(&finished) : "memory");
    else asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], 3;"
                      : "=r"(turn) : "l"(&finished) : "memory");
    if (turn == 3) out[8] = out[0] + out[1] + out[2] + out[3];
  }
  KERNEL through_global(int* p, int fault) {
    p[T] = 1;
    if (!fault) __syncthreads();
    if (T == 40) p[T] = p[fault];
  }
  KERNEL clamped(int* p, int count) {
    const int value = __ldcg(p + min(T, count - 1));
    if (T < count) p[T] = value + 1;
  }
  KERNEL dependent(int* out, const int* in, int fault) {
    int value = fault == 1 ? out[T] : in[T];
    if (fault == 2) out[T] = 0;
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
    out[T] += value;
  }
  KERNEL copy(const char* from, char* to) { to[T] = from[T]; }
  KERNEL turns(int* count, int* out) { out[atomicAdd(count, 1)] = blockIdx.x; })";

class Sanitizer : public SimulatorTest {
 protected:
  // A fault leaves the context unusable, so each run has a new one.
  CUresult Run(const char* kernel, int fault, unsigned blocks = 1) {
    EXPECT_CU(cuDevicePrimaryCtxReset(0));
    EXPECT_CU(Launch(Load(kSource, kernel), {blocks, 64}, Upload(std::vector<int>(64)), fault));
    return cuCtxSynchronize();
  }
};

constexpr CUresult kFailed = CUDA_ERROR_LAUNCH_FAILED;

TEST_F(Sanitizer, MissingBlockBarriers) {
  EXPECT_CU(Run("exchange", 0));
  EXPECT_FAULT(Run("exchange", 1), kFailed, R"(uninitialized shared read.*thread \(23,)");
  EXPECT_FAULT(
      Run("exchange", 2), kFailed,
      R"(racing shared read.*after the write by thread 0 at PTX line [0-9]+: st.shared.*)"
      R"(kernel exchange, block \(0,0,0\), thread \(32,0,0\), PTX line [0-9]+: ld.shared)");
  EXPECT_FAULT(Run("exchange", 3), kFailed, "racing shared");
}

TEST_F(Sanitizer, ThreadsMayStoreOneValueButNotSeveral) {
  EXPECT_CU(Run("broadcast", 0));
  EXPECT_FAULT(Run("broadcast", 1), kFailed, "racing shared write.*after the write by thread 31");
  EXPECT_FAULT(Run("broadcast", 2), kFailed, R"(after the write by thread 0.*thread \(1,)");
}

TEST_F(Sanitizer, AReadInAnotherWarpIsNotHiddenByLaterReads) {
  EXPECT_FAULT(Run("broadcast", 3), kFailed, "racing shared write.*after the read by thread 63");
}

TEST_F(Sanitizer, LanesNeedAWarpBarrierThatNamesThemBoth) {
  EXPECT_CU(Run("within_warp", 0));
  EXPECT_FAULT(Run("within_warp", 1), kFailed, "racing shared read of 1 bytes");
  EXPECT_FAULT(Run("within_warp", 2), kFailed, "(racing|uninitialized) shared read of 1 bytes");
}

TEST_F(Sanitizer, AnArrivalOrdersOnlyWhatCameBeforeIt) {
  EXPECT_CU(Run("producer", 0));
  EXPECT_FAULT(Run("producer", 1), kFailed, R"(racing shared read.*thread \(33,)");
}

TEST_F(Sanitizer, AnAsyncCopyNeedsAWaitAndThenABarrier) {
  EXPECT_CU(Run("async_copy", 0));
  EXPECT_FAULT(Run("async_copy", 1), kFailed, "racing shared read");
  EXPECT_FAULT(Run("async_copy", 2), kFailed, "nothing waited for the write.*cp.async");
}

TEST_F(Sanitizer, DistributedSharedMemory) {
  EXPECT_CU(Run("cluster", 0, 8));
  EXPECT_FAULT(Run("cluster", 1, 4), kFailed, "write by thread 0 of block 1 of the cluster");
  EXPECT_FAULT(Run("cluster", 2, 4), CUDA_ERROR_ILLEGAL_ADDRESS, "has started");
  EXPECT_FAULT(Run("cluster", 3, 4), kFailed, "racing shared.*of block . of the cluster");
  EXPECT_FAULT(Run("cluster", 4, 4), CUDA_ERROR_ILLEGAL_ADDRESS, "has exited");
}

TEST_F(Sanitizer, TheLastBlockNeedsFencesOnBothSides) {
  EXPECT_CU(Run("last_block", 0, 4));
  for (int fault = 1; fault <= 4; ++fault) {
    EXPECT_FAULT(Run("last_block", fault, 4), kFailed,
                 "racing global read.*write by thread 32 of another block");
  }
  EXPECT_FAULT(Run("last_block", 5, 4), kFailed, "non-coherent global read.*this kernel wrote it");
  EXPECT_CU(Run("release_acquire", 0, 4));
  EXPECT_FAULT(Run("release_acquire", 1, 4), kFailed, "racing global read");
}

TEST_F(Sanitizer, ABlockNeedsABarrierToShareGlobalMemory) {
  EXPECT_CU(Run("through_global", 0));
  EXPECT_FAULT(Run("through_global", 1), kFailed, "racing global read.*the write by thread 1 at");
}

TEST_F(Sanitizer, IdleThreadsMayLoadWhatOthersUpdateInPlace) { EXPECT_CU(Run("clamped", 5)); }

TEST_F(Sanitizer, ADependentLaunchMustWaitBeforeItTouchesTheResults) {
  const auto run = [&](int fault) {
    EXPECT_CU(cuDevicePrimaryCtxReset(0));
    CUdeviceptr out = Upload(std::vector<int>(32)), in = Upload(std::vector<int>(32));
    void* arguments[] = {&out, &in, &fault};
    CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    early.value.programmaticStreamSerializationAllowed = 1;
    const CUfunction function = Load(kSource, "dependent");
    for (unsigned attributes : {0, 1}) {
      const CUlaunchConfig config{1, 1, 1, 32, 1, 1, 0, nullptr, &early, attributes};
      EXPECT_CU(cuLaunchKernelEx(&config, function, arguments, nullptr));
    }
    return cuCtxSynchronize();
  };
  EXPECT_CU(run(0));
  EXPECT_FAULT(run(1), kFailed, "racing global read.*griddepcontrol.wait");
  EXPECT_FAULT(run(2), kFailed, "racing global write.*griddepcontrol.wait");
}

TEST_F(Sanitizer, UninitializedBytesAreFollowedThroughCopies) {
  const CUfunction copy = Load(kSource, "copy");
  const CUdeviceptr a = Allocate<char>(100), b = Allocate<char>(100), c = Allocate<char>(100);
  ASSERT_CU(cuMemsetD8(a, 0xff, 45));
  ASSERT_CU(cuMemcpyDtoD(b + 7, a + 2, 90));
  ASSERT_CU(Launch(copy, {1, 43}, b + 7, c));
  ASSERT_CU(Launch(copy, {1, 43}, c, a));
  ASSERT_CU(cuCtxSynchronize());
  ASSERT_CU(Launch(copy, {1, 44}, b + 7, c));
  EXPECT_FAULT(cuCtxSynchronize(), kFailed, "uninitialized global read.*offset 50 of");
}

TEST_F(Sanitizer, CanBeTurnedOff) {
  const ScopedVariable off("CROSSFUSE_SIMULATE_CUDA_SANITIZE", "0");
  EXPECT_CU(Run("exchange", 2));
}

TEST_F(Sanitizer, BlocksRunOnceEachInAnOrderThatChanges) {
  const auto order = [&] {
    const CUdeviceptr out = Allocate<int>(1000);
    EXPECT_CU(Launch(Load(kSource, "turns"), {1000}, Upload<int>({0}), out));
    return Download<int>(out, 1000);
  };
  std::vector<int> rising(1000);
  std::iota(rising.begin(), rising.end(), 0);
  std::vector<int> first = order();
  EXPECT_NE(first, rising);
  EXPECT_FALSE(first == order() && first == order());
  std::ranges::sort(first);
  EXPECT_EQ(first, rising);
  const ScopedVariable in_order("CROSSFUSE_SIMULATE_CUDA_SEED", "0");
  EXPECT_EQ(order(), rising);
}

}  // namespace
}  // namespace crossfuse::cudasim
