// ocloc, Intel's offline compiler, opened as a library at run time. It needs no device.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

// It needs <cstdint> before it.
#include <ocloc_api.h>

#include "absl/status/statusor.h"
#include "crossfuse/device_api/plugin.h"
#include "target.h"

namespace crossfuse::level_zero {

// For the step from SPIR-V to machine code. Without the first, a buffer must be below 4 GiB.
std::string BuildFlags(const Numerics& numerics, absl::string_view spirv);

class Compiler {
 public:
  // Looks for the library on the first call.
  static absl::StatusOr<const Compiler*> Get();

  // Tells builds of ocloc apart.
  const std::string& version() const { return version_; }
  // The binary is SPIR-V. For a target that names a GPU, that is also compiled to machine code,
  // which gives the report.
  absl::StatusOr<plugin::Compiled> Compile(const std::string& source, const Target& target,
                                           const Numerics& numerics) const;

 private:
  struct Output {
    std::string binary, log;
  };

  static absl::StatusOr<const Compiler*> Open();
  absl::StatusOr<Output> ToSpirv(const std::string& source, const Numerics& numerics) const;
  // InvalidArgument if ocloc does not know the device.
  absl::StatusOr<Output> Invoke(const char* name, absl::string_view input,
                                std::vector<const char*> options) const;

  std::string version_;
  decltype(&oclocInvoke) invoke_ = nullptr;
  decltype(&oclocFreeOutput) free_output_ = nullptr;
  mutable std::mutex mutex_;  // Nothing promises that ocloc can run on several threads.
};

}  // namespace crossfuse::level_zero
