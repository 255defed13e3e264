// hiprtc, found and opened at run time. It needs no device.
#pragma once

#include <hip/hiprtc.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/codegen/vendor_library.h"
#include "crossfuse/device_api/plugin.h"

namespace crossfuse::hip {

#define XF_HIPRTC_FUNCTIONS(X) \
  X(hiprtcGetErrorString)      \
  X(hiprtcCreateProgram)       \
  X(hiprtcDestroyProgram)      \
  X(hiprtcCompileProgram)      \
  X(hiprtcGetProgramLogSize)   \
  X(hiprtcGetProgramLog)       \
  X(hiprtcGetCodeSize)         \
  X(hiprtcGetCode)

class Compiler {
 public:
  // Looks for the library on the first call. The error lists where.
  static absl::StatusOr<const Compiler*> Get();

  // Tells builds of hiprtc apart.
  const std::string& version() const { return version_; }
  // The binary is a code object.
  absl::StatusOr<plugin::Compiled> Compile(const std::string& source,
                                           const std::string& architecture,
                                           const Numerics& numerics) const;

 private:
  static absl::StatusOr<const Compiler*> Open();
  absl::Status ListArchitectures(const VendorLibrary& hiprtc);

  std::string version_;
  std::vector<std::string> architectures_;
#define XF_DECLARE(name) decltype(&::name) name = nullptr;
  XF_HIPRTC_FUNCTIONS(XF_DECLARE)
#undef XF_DECLARE
};

}  // namespace crossfuse::hip
