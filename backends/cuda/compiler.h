// NVRTC, found and opened at run time. It needs no driver.
#pragma once

#include <nvrtc.h>

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "crossfuse/codegen/vendor_library.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse::cuda {

struct Cubin {
  std::string bytes;
  // The most that any of its kernels uses, as ptxas reports it.
  int64_t registers = 0;
  int64_t spill_bytes = 0;
  int64_t shared_bytes = 0;
};

class Compiler {
 public:
  // Looks for the library on the first call. The error lists where.
  static absl::StatusOr<const Compiler*> Get();

  // Tells builds of NVRTC apart.
  const std::string& version() const { return version_; }
  absl::StatusOr<Cubin> Compile(const std::string& source, int architecture,
                                const Numerics& numerics) const;

 private:
  static absl::StatusOr<const Compiler*> Find();
  static absl::StatusOr<const Compiler*> Open(VendorLibrary library);
  absl::StatusOr<int> NearestArchitecture(int architecture) const;

  int release_ = 0;  // 1302 for 13.2.
  std::string version_;
  decltype(&nvrtcVersion) get_version_ = nullptr;
  decltype(&nvrtcGetErrorString) error_string_ = nullptr;
  decltype(&nvrtcGetNumSupportedArchs) architecture_count_ = nullptr;
  decltype(&nvrtcGetSupportedArchs) architectures_ = nullptr;
  decltype(&nvrtcCreateProgram) create_ = nullptr;
  decltype(&nvrtcDestroyProgram) destroy_ = nullptr;
  decltype(&nvrtcCompileProgram) compile_ = nullptr;
  decltype(&nvrtcGetProgramLogSize) log_size_ = nullptr;
  decltype(&nvrtcGetProgramLog) log_ = nullptr;
  decltype(&nvrtcGetCUBINSize) cubin_size_ = nullptr;
  decltype(&nvrtcGetCUBIN) cubin_ = nullptr;
};

}  // namespace crossfuse::cuda
