// Compiles CUDA C++ with NVRTC and runs it through the driver API, as any program would.

#pragma once

#include <cuda.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <string>
#include <vector>

#define ASSERT_CU(call) ASSERT_EQ(call, CUDA_SUCCESS)
#define EXPECT_CU(call) EXPECT_EQ(call, CUDA_SUCCESS)

namespace crossfuse::cudasim {

int Architecture();  // Of device 0, such as 90.

// Returns a cubin, for device 0 unless told otherwise. KERNEL stands for `extern "C" __global__
// void` in the source.
const std::string& Compile(const std::string& source, int architecture = Architecture(),
                           bool line_info = true);

// Sets an environment variable until the end of a scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  ~ScopedVariable() { unsetenv(name_); }

 private:
  const char* name_;
};

struct Shape {
  unsigned grid = 1, block = 1, shared_bytes = 0;
  CUstream stream = nullptr;
};

// Each test has a fresh primary context, current on its thread.
class SimulatorTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  static CUfunction Load(const std::string& source, const char* name);

  template <typename T>
  static CUdeviceptr Allocate(size_t count) {
    CUdeviceptr address = 0;
    EXPECT_CU(cuMemAlloc(&address, count * sizeof(T)));
    return address;
  }

  template <typename T>
  static CUdeviceptr Upload(const std::vector<T>& values) {
    const CUdeviceptr address = Allocate<T>(values.size());
    EXPECT_CU(cuMemcpyHtoD(address, values.data(), values.size() * sizeof(T)));
    return address;
  }

  template <typename T>
  static std::vector<T> Download(CUdeviceptr address, size_t count) {
    std::vector<T> values(count);
    EXPECT_CU(cuMemcpyDtoH(values.data(), address, count * sizeof(T)));
    return values;
  }

  template <typename... Arguments>
  static CUresult Launch(CUfunction function, Shape shape, Arguments... arguments) {
    void* pointers[] = {&arguments..., nullptr};
    return cuLaunchKernel(function, shape.grid, 1, 1, shape.block, 1, 1, shape.shared_bytes,
                          shape.stream, pointers, nullptr);
  }

  CUcontext context_ = nullptr;
};

// Expects a call to return `code` and to print a message that matches `pattern`.
#define EXPECT_FAULT(call, code, pattern)                                                 \
  do {                                                                                    \
    testing::internal::CaptureStderr();                                                   \
    const CUresult result = (call);                                                       \
    ExpectFault(result, testing::internal::GetCapturedStderr(), code, pattern, __LINE__); \
  } while (false)

void ExpectFault(CUresult result, const std::string& message, CUresult code, const char* pattern,
                 int line);

}  // namespace crossfuse::cudasim
