// The HIP runtime of ROCm 5, 6 or 7, opened at run time.
#pragma once

#include <hip/hip_runtime_api.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace crossfuse::hip {

// These have the same names, types and constants in all three versions.
#define XF_HIP_FUNCTIONS(X)             \
  X(hipInit)                            \
  X(hipRuntimeGetVersion)               \
  X(hipGetErrorName)                    \
  X(hipGetLastError)                    \
  X(hipGetDeviceCount)                  \
  X(hipGetDevice)                       \
  X(hipSetDevice)                       \
  X(hipDeviceGetAttribute)              \
  X(hipDeviceSynchronize)               \
  X(hipMalloc)                          \
  X(hipFree)                            \
  X(hipHostMalloc)                      \
  X(hipHostFree)                        \
  X(hipHostGetDevicePointer)            \
  X(hipMemcpyAsync)                     \
  X(hipModuleLoadData)                  \
  X(hipModuleUnload)                    \
  X(hipModuleGetFunction)               \
  X(hipModuleLaunchKernel)              \
  X(hipGraphCreate)                     \
  X(hipGraphDestroy)                    \
  X(hipGraphAddKernelNode)              \
  X(hipGraphInstantiate)                \
  X(hipGraphExecKernelNodeSetParams)    \
  X(hipGraphExecDestroy)                \
  X(hipGraphLaunch)                     \
  X(hipStreamCreateWithFlags)           \
  X(hipStreamDestroy)                   \
  X(hipStreamSynchronize)               \
  X(hipStreamIsCapturing)               \
  X(hipThreadExchangeStreamCaptureMode) \
  X(hipEventCreateWithFlags)            \
  X(hipEventDestroy)                    \
  X(hipEventRecord)                     \
  X(hipEventSynchronize)                \
  X(hipEventElapsedTime)

// The folders that may hold ROCm's libraries, the best first.
std::vector<std::string> RocmFolders();

class Driver {
 public:
  struct Identity {
    std::string name;
    std::string architecture;  // Such as "gfx942".
  };

  // Opens and initializes the runtime on the first call.
  static absl::StatusOr<const Driver*> Get();

  // An error that says what was being done, and gives the runtime's name for the result.
  absl::Status Check(hipError_t result, absl::string_view action) const {
    return result == hipSuccess ? absl::OkStatus() : Error(result, action);
  }
  absl::Status Error(hipError_t result, absl::string_view action) const;
  // For a call whose failure cannot be reported.
  void Try(hipError_t result) const { Check(result, "").IgnoreError(); }

  absl::StatusOr<Identity> Identify(int device) const;
  const std::string& folder() const { return folder_; }
  bool IsAtLeast(int major, int minor) const {
    return version_ >= major * 10'000'000 + minor * 100'000;
  }

#define XF_DECLARE(name) decltype(&::name) name = nullptr;
  XF_HIP_FUNCTIONS(XF_DECLARE)
#undef XF_DECLARE

 private:
  static absl::StatusOr<const Driver*> Open();

  std::string folder_;  // Of the library.
  int version_ = 0;
  hipError_t (*get_properties_)(void* properties, int device) = nullptr;
};

// Makes a device the thread's current one until the end of a scope. With `relax_capture`, the
// thread may also allocate and load modules while some stream is being captured into a graph.
class ScopedDevice {
 public:
  ScopedDevice(const Driver& driver, int device, bool relax_capture = false);
  ~ScopedDevice();
  ScopedDevice(const ScopedDevice&) = delete;
  ScopedDevice& operator=(const ScopedDevice&) = delete;

  const absl::Status& status() const { return status_; }

 private:
  const Driver& driver_;
  absl::Status status_;
  int previous_ = 0;
  bool switched_ = false, relaxed_ = false;
  hipStreamCaptureMode mode_ = hipStreamCaptureModeRelaxed;
};

}  // namespace crossfuse::hip
