// One planted fault for each of the simulator's checks.

#include <unistd.h>

#include <array>
#include <thread>

#include "simulators/cuda/harness.h"

namespace crossfuse::cudasim {
namespace {

using Faults = SimulatorTest;

const char* const kSource = R"(
  KERNEL store(int* p) { p[blockIdx.x * blockDim.x + threadIdx.x] = 1; }
  KERNEL copy_vector(const int4* from, int4* to) { *to = *from; }
  KERNEL shared_at(int* out, int at) {
    extern __shared__ char bytes[];
    for (int i = 0; i < 64; ++i) bytes[i] = 0;
    *out = *(volatile int*)(bytes + at);
  }
  KERNEL local_at(int* out, int at) {
    volatile int local[8];
    for (int i = 0; i < 8; ++i) local[i] = i;
    *out = local[at];
  }
  struct Table { int values[4]; };
  KERNEL param_at(int* out, int at, const __grid_constant__ Table table) {
    *out = table.values[at];
  }
  KERNEL divergent_barrier() {
    if (threadIdx.x < 16) asm volatile("bar.sync 0; // first"); else asm volatile("bar.sync  0;");
  }
  KERNEL unmet_barrier() { asm volatile("bar.sync 1, 128;"); }
  KERNEL unmet_shuffle(int* out) {
    if (threadIdx.x < 16) *out = __shfl_xor_sync(~0u, 1, 1);
    __syncthreads();
  }
  KERNEL outside_mask(int* out) { *out = __shfl_sync(0xffff, 1, 0); }
  KERNEL wait_for_all_blocks(int* count) {
    atomicAdd(count, 1);
    while (*(volatile int*)count < gridDim.x * blockDim.x) {}
  }
  KERNEL trap() { __trap(); }
  KERNEL assertion() { assert(threadIdx.x > 0); }
  KERNEL __launch_bounds__(128) bounded() {}
  KERNEL many_registers(volatile float* p) {
    float values[100];
    for (int i = 0; i < 100; ++i) values[i] = p[i];
    for (int i = 0; i < 100; ++i) p[i] = values[99 - i];
  })";

TEST_F(Faults, AGlobalOverrunNamesItsPlaceAndSticks) {
  ASSERT_CU(Launch(Load(kSource, "store"), {2, 64}, Allocate<int>(100)));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS,
               "out-of-bounds global write of 4 bytes .*offset 400 of an allocation of 400 bytes.* "
               R"(kernel store, block \(1,0,0\), thread \(36,0,0\), PTX line [0-9]+: st.global)");
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemAlloc(&address, 4), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Faults, AGlobalUnderrun) {
  ASSERT_CU(Launch(Load(kSource, "store"), {}, Allocate<int>(1) - 4));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS, "offset -4 of");
}

TEST_F(Faults, FreedMemory) {
  const CUdeviceptr address = Allocate<int>(1);
  ASSERT_CU(cuMemFree(address));
  EXPECT_FAULT(cuMemFree(address), CUDA_ERROR_INVALID_VALUE, "freed");
  ASSERT_CU(Launch(Load(kSource, "store"), {}, address));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS, "freed");
}

TEST_F(Faults, AHostPointerInAKernel) {
  int host = 0;
  ASSERT_CU(Launch(Load(kSource, "store"), {}, &host));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS, "not a device address");
}

TEST_F(Faults, AMisalignedVector) {
  ASSERT_CU(Launch(Load(kSource, "copy_vector"), {}, Allocate<int>(8) + 8, Allocate<int>(4)));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_MISALIGNED_ADDRESS, "global read of 16 bytes");
}

TEST_F(Faults, ASharedOverrun) {
  ASSERT_CU(Launch(Load(kSource, "shared_at"), {1, 1, 64}, Allocate<int>(1), 60));
  ASSERT_CU(cuCtxSynchronize());
  ASSERT_CU(Launch(Load(kSource, "shared_at"), {1, 1, 64}, Allocate<int>(1), 64));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS, "shared read.*offset 64 of 64");
}

TEST_F(Faults, AMisalignedSharedRead) {
  ASSERT_CU(Launch(Load(kSource, "shared_at"), {1, 1, 64}, Allocate<int>(1), 2));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned shared read");
}

TEST_F(Faults, ALocalOverrun) {
  ASSERT_CU(Launch(Load(kSource, "local_at"), {}, Allocate<int>(1), 8));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS, "local read.*offset 32 of 32");
}

TEST_F(Faults, AParameterOverrun) {
  const std::array<int, 4> table = {5, 6, 7, 8};
  const CUdeviceptr out = Allocate<int>(1);
  ASSERT_CU(Launch(Load(kSource, "param_at"), {}, out, 3, table));
  EXPECT_EQ(Download<int>(out, 1)[0], 8);
  ASSERT_CU(Launch(Load(kSource, "param_at"), {}, out, 4, table));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds param read");
}

TEST_F(Faults, ADivergentBarrier) {
  ASSERT_CU(Launch(Load(kSource, "divergent_barrier"), {1, 32}));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_LAUNCH_FAILED, "divergent barrier");
}

TEST_F(Faults, ABarrierThatIsNeverMet) {
  ASSERT_CU(Launch(Load(kSource, "unmet_barrier"), {1, 64}));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_LAUNCH_FAILED, "deadlock.*bar.sync");
}

TEST_F(Faults, AShuffleThatIsNeverMet) {
  ASSERT_CU(Launch(Load(kSource, "unmet_shuffle"), {1, 32}, Allocate<int>(1)));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_LAUNCH_FAILED, "deadlock.*shfl");
}

TEST_F(Faults, AThreadOutsideItsMemberMask) {
  ASSERT_CU(Launch(Load(kSource, "outside_mask"), {1, 32}, Allocate<int>(1)));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_INSTRUCTION, R"(member mask.*thread \(16,)");
}

TEST_F(Faults, WaitingForABlockThatMayNotBeResident) {
  ASSERT_CU(Launch(Load(kSource, "wait_for_all_blocks"), {2, 32}, Upload<int>({0})));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_LAUNCH_TIMEOUT, "endless loop");
}

TEST_F(Faults, AnAssertion) {
  ASSERT_CU(Launch(Load(kSource, "assertion"), {}));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_ASSERT, "Assertion `threadIdx.x > 0` failed");
  EXPECT_EQ(cuStreamSynchronize(nullptr), CUDA_ERROR_ASSERT);
}

TEST_F(Faults, ATrap) {
  ASSERT_CU(Launch(Load(kSource, "trap"), {}));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_LAUNCH_FAILED, "trap in kernel trap");
}

TEST_F(Faults, LaunchLimits) {
  const CUfunction bounded = Load(kSource, "bounded"), many = Load(kSource, "many_registers");
  EXPECT_FAULT(Launch(bounded, {0, 1}), CUDA_ERROR_INVALID_VALUE, "grid's x");
  EXPECT_FAULT(cuLaunchKernel(bounded, 1, 65536, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr),
               CUDA_ERROR_INVALID_VALUE, "grid's y");
  EXPECT_FAULT(cuLaunchKernel(bounded, 1, 1, 1, 1, 1, 65, 0, nullptr, nullptr, nullptr),
               CUDA_ERROR_INVALID_VALUE, "block's z");
  EXPECT_FAULT(cuLaunchKernel(bounded, 1, 1, 1, 64, 32, 1, 0, nullptr, nullptr, nullptr),
               CUDA_ERROR_INVALID_VALUE, "at most 1024 threads");
  EXPECT_FAULT(Launch(bounded, {1, 129}), CUDA_ERROR_INVALID_VALUE, "maxntid");
  EXPECT_FAULT(Launch(many, {1, 1024}, Allocate<float>(100)), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
               "1[0-9][0-9] registers each");
  EXPECT_FAULT(cuLaunchKernel(many, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr),
               CUDA_ERROR_INVALID_VALUE, "8 bytes of parameters");

  constexpr auto kLimit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  EXPECT_FAULT(Launch(bounded, {1, 1, 48 * 1024 + 1}), CUDA_ERROR_INVALID_VALUE, "dynamic shared");
  EXPECT_FAULT(cuFuncSetAttribute(bounded, kLimit, 228 * 1024), CUDA_ERROR_INVALID_VALUE, "232448");
  ASSERT_CU(cuFuncSetAttribute(bounded, kLimit, 227 * 1024));
  EXPECT_CU(Launch(bounded, {1, 128, 227 * 1024}));
  EXPECT_CU(cuCtxSynchronize());
}

TEST_F(Faults, ModulesThatCannotRun) {
  CUmodule module = nullptr;
  const auto load = [&](const std::string& image) {
    return cuModuleLoadData(&module, image.data());
  };
  EXPECT_FAULT(load(Compile("KERNEL k() {}", 80)), CUDA_ERROR_NO_BINARY_FOR_GPU, "for sm_80");
  EXPECT_FAULT(load(Compile("KERNEL k() {}", 90, false)), CUDA_ERROR_NOT_SUPPORTED, "-lineinfo");
  EXPECT_FAULT(load("junk"), CUDA_ERROR_INVALID_IMAGE, "not a cubin");
  EXPECT_FAULT(load(Compile(R"(KERNEL k() { asm volatile("pmevent 1;"); })")),
               CUDA_ERROR_INVALID_PTX, "unknown instruction in kernel k, PTX line [0-9]+: pmevent");
  EXPECT_FAULT(
      load(Compile(R"(KERNEL k(int* p) { asm("prmt.b32.rc8 %0, %0, %0, %0;" : "+r"(*p)); })")),
      CUDA_ERROR_INVALID_PTX, "unknown instruction.*rc8");

  std::string nested = Compile("KERNEL k(int* p) { *p = 1; }");
  const std::string braces = ".global .b8 a = " + std::string(40, '{');
  nested.replace(nested.find(".version"), braces.size(), braces);
  EXPECT_FAULT(load(nested), CUDA_ERROR_INVALID_PTX, "nested less deeply");
}

TEST_F(Faults, BadCopies) {
  char host[8] = {};
  const CUdeviceptr device = Allocate<int>(1);
  EXPECT_FAULT(cuMemcpyHtoD(device, host, 5), CUDA_ERROR_INVALID_VALUE, "out of bounds");
  EXPECT_FAULT(cuMemsetD32(device, 0, 2), CUDA_ERROR_INVALID_VALUE, "out of bounds");
  EXPECT_FAULT(cuMemcpyDtoH(reinterpret_cast<void*>(device), device, 4), CUDA_ERROR_INVALID_VALUE,
               "not a host pointer");
  CUdeviceptr huge = 0;
  EXPECT_FAULT(cuMemAlloc(&huge, size_t{1} << 40), CUDA_ERROR_OUT_OF_MEMORY, "are free");
}

TEST_F(Faults, AChildOfAProcessThatUsedADevice) {
  EXPECT_EXIT(_exit(cuCtxSynchronize()), testing::ExitedWithCode(CUDA_ERROR_NOT_INITIALIZED),
              "forked after");
}

TEST_F(Faults, ContextRules) {
  const CUfunction store = Load(kSource, "store");
  const CUdeviceptr memory = Allocate<int>(1);
  std::thread([&] {
    EXPECT_FAULT(Launch(store, {}, memory), CUDA_ERROR_INVALID_CONTEXT, "no current context");
  }).join();

  CUstream stream = nullptr;
  ASSERT_CU(cuStreamCreate(&stream, 0));
  ASSERT_CU(cuStreamDestroy(stream));
  EXPECT_FAULT(Launch(store, {.stream = stream}, memory), CUDA_ERROR_INVALID_HANDLE, "live stream");

  CUcontext other = nullptr;
  ASSERT_CU(cuDevicePrimaryCtxRetain(&other, 1));
  ASSERT_CU(cuCtxPushCurrent(other));
  EXPECT_FAULT(Launch(store, {}, memory), CUDA_ERROR_INVALID_HANDLE, "kernel store is of device 0");
  ASSERT_CU(Launch(Load(kSource, "store"), {}, memory));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS, "memory of device 0");
  ASSERT_CU(cuDevicePrimaryCtxRelease(1));
  EXPECT_FAULT(cuCtxSynchronize(), CUDA_ERROR_CONTEXT_IS_DESTROYED, "has been released");
  ASSERT_CU(cuCtxPopCurrent(nullptr));
  EXPECT_CU(cuCtxSynchronize());
}

}  // namespace
}  // namespace crossfuse::cudasim
