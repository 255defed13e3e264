// NVRTC, found and opened at run time. It needs no driver.
#pragma once

#include <nvrtc.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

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
  // The installed releases, which it looks for on the first call: those whose cubins the driver
  // runs, the newest first, and then the rest. If there is none, the error lists where it looked.
  static const absl::StatusOr<std::vector<Compiler>>& All();
  // The first of them that can compile for the architecture.
  static absl::StatusOr<const Compiler*> For(int architecture);

  // Tells builds of NVRTC apart.
  const std::string& version() const { return version_; }
  int64_t MaxParameterBytes(int architecture) const;
  // With `all_registers`, ptxas never spills just to fit more blocks on a multiprocessor.
  absl::StatusOr<Cubin> Compile(const std::string& source, int architecture,
                                const Numerics& numerics, bool all_registers = false) const;

 private:
  static absl::StatusOr<std::vector<Compiler>> Find();
  static absl::StatusOr<Compiler> Open(absl::StatusOr<VendorLibrary> library);
  std::optional<int> NearestArchitecture(int architecture) const;

  int release_ = 0;  // 1302 for 13.2.
  std::string version_;
  std::vector<int> architectures_;
  decltype(&nvrtcGetErrorString) error_string_ = nullptr;
  decltype(&nvrtcCreateProgram) create_ = nullptr;
  decltype(&nvrtcDestroyProgram) destroy_ = nullptr;
  decltype(&nvrtcCompileProgram) compile_ = nullptr;
  decltype(&nvrtcGetProgramLogSize) log_size_ = nullptr;
  decltype(&nvrtcGetProgramLog) log_ = nullptr;
  decltype(&nvrtcGetCUBINSize) cubin_size_ = nullptr;
  decltype(&nvrtcGetCUBIN) cubin_ = nullptr;
};

}  // namespace crossfuse::cuda
