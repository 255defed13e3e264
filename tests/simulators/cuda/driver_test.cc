// The driver API, used correctly.

#include <cfenv>

#include "simulators/cuda/harness.h"

namespace crossfuse::cudasim {
namespace {

using Driver = SimulatorTest;

const char* const kSource = R"(
  KERNEL add(char amount, int* p) { *p += amount; }
  KERNEL third(float* p) { *p /= 3; })";

TEST_F(Driver, DescribesASimulatedH100) {
  char name[64];
  int multiprocessors = 0;
  ASSERT_CU(cuDeviceGetName(name, sizeof(name), 0));
  ASSERT_CU(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
  EXPECT_STREQ(name, "Simulated NVIDIA H100");
  EXPECT_EQ(Architecture(), 90);
  EXPECT_EQ(multiprocessors, 132);
}

TEST_F(Driver, PicksEntryPointsByVersion) {
  void* function = nullptr;
  CUdriverProcAddressQueryResult status;
  ASSERT_CU(cuGetProcAddress("cuCtxGetDevice", &function, 12000, 0, &status));
  EXPECT_EQ(function, reinterpret_cast<void*>(cuCtxGetDevice));
  ASSERT_CU(cuGetProcAddress("cuCtxGetDevice", &function, 13000, 0, &status));
  EXPECT_EQ(function, reinterpret_cast<void*>(cuCtxGetDevice_v2));
  ASSERT_CU(cuGetProcAddress("cuLaunchKernelEx", &function, 11000, 0, &status));
  EXPECT_EQ(function, nullptr);
  EXPECT_EQ(status, CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
  ASSERT_CU(cuGetProcAddress("cuNothing", &function, 13000, 0, &status));
  EXPECT_EQ(status, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
}

TEST_F(Driver, DeviceMemoryIsPoisonedAndOutOfTheHostsReach) {
  const CUdeviceptr address = Allocate<int>(2);
  EXPECT_EQ(Download<int>(address, 2), (std::vector{-1, -1}));
  EXPECT_DEATH(*reinterpret_cast<volatile int*>(address) = 0, "");
}

TEST_F(Driver, WorkWaitsUntilSomethingWaitsForIt) {
  void* pinned = nullptr;
  CUdeviceptr mapped = 0;
  ASSERT_CU(cuMemHostAlloc(&pinned, sizeof(int), CU_MEMHOSTALLOC_DEVICEMAP));
  ASSERT_CU(cuMemHostGetDevicePointer(&mapped, pinned, 0));
  int& value = *static_cast<int*>(pinned) = 0;
  CUstream blocking = nullptr, independent = nullptr;
  ASSERT_CU(cuStreamCreate(&blocking, CU_STREAM_DEFAULT));
  ASSERT_CU(cuStreamCreate(&independent, CU_STREAM_NON_BLOCKING));
  const CUfunction add = Load(kSource, "add");

  ASSERT_CU(Launch(add, {.stream = blocking}, char{1}, mapped));
  ASSERT_CU(Launch(add, {.stream = independent}, char{10}, mapped));
  EXPECT_EQ(value, 0);
  ASSERT_CU(cuStreamSynchronize(nullptr));
  EXPECT_EQ(value, 1);

  CUevent event = nullptr;
  ASSERT_CU(cuEventCreate(&event, 0));
  ASSERT_CU(cuEventRecord(event, independent));
  ASSERT_CU(Launch(add, {.stream = independent}, char{100}, mapped));
  ASSERT_CU(cuStreamWaitEvent(blocking, event, 0));
  ASSERT_CU(cuStreamSynchronize(blocking));
  EXPECT_EQ(value, 11);

  EXPECT_EQ(cuStreamQuery(independent), CUDA_ERROR_NOT_READY);
  EXPECT_CU(cuStreamQuery(independent));
  EXPECT_EQ(value, 111);
}

TEST_F(Driver, AsyncCopiesTakePageableDataAtOnceAndPinnedDataLate) {
  void* pinned = nullptr;
  ASSERT_CU(cuMemAllocHost(&pinned, sizeof(int)));
  int pageable = 1;
  *static_cast<int*>(pinned) = 1;
  const CUdeviceptr device = Allocate<int>(3);
  ASSERT_CU(cuMemsetD32Async(device, 7, 3, nullptr));
  ASSERT_CU(cuMemcpyHtoDAsync(device, &pageable, 4, nullptr));
  ASSERT_CU(cuMemcpyHtoDAsync(device + 4, pinned, 4, nullptr));
  pageable = *static_cast<int*>(pinned) = 2;
  EXPECT_EQ(Download<int>(device, 3), (std::vector{1, 2, 7}));
}

TEST_F(Driver, TakesParametersAsOneBuffer) {
  struct {
    char amount;
    CUdeviceptr p;
  } buffer = {5, Upload<int>({2})};
  size_t size = sizeof(buffer);
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &buffer, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                   CU_LAUNCH_PARAM_END};
  ASSERT_CU(cuLaunchKernel(Load(kSource, "add"), 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, extra));
  EXPECT_EQ(Download<int>(buffer.p, 1)[0], 7);
}

TEST_F(Driver, OccupancyFollowsThreadsAndSharedMemory) {
  const CUfunction add = Load(kSource, "add");
  int blocks = 0;
  ASSERT_CU(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, add, 128, 0));
  EXPECT_EQ(blocks, 16);
  ASSERT_CU(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, add, 128, 48 * 1024));
  EXPECT_EQ(blocks, 4);
}

TEST_F(Driver, TheHostsRoundingModeStaysOutOfKernels) {
  const CUdeviceptr p = Upload<float>({1});
  ASSERT_CU(Launch(Load(kSource, "third"), {}, p));
  std::fesetround(FE_DOWNWARD);
  EXPECT_CU(cuCtxSynchronize());
  EXPECT_EQ(std::fegetround(), FE_DOWNWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(Download<float>(p, 1)[0], 0x1.555556p-2f);
}

}  // namespace
}  // namespace crossfuse::cudasim
