// Kernels that are loaded on a device, and the cache through which they get there.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/device.h"

namespace crossfuse {

// Unloads when the last reference goes.
using Executable = std::shared_ptr<xf_executable>;

Executable Own(const Device& device, xf_executable* loaded);

struct KernelVariant {
  absl::string_view kernel;
  std::string variant;
};

// Takes each from memory, or else from disk, or else compiles it. Equal requests are served once,
// and the others side by side.
std::vector<absl::StatusOr<Executable>> GetExecutables(Device& device,
                                                       absl::Span<const KernelVariant> requests);

// All but the request that a compiled kernel depends on. A rebuilt plugin is another plugin.
absl::StatusOr<std::string> CompilerKey(const Device& device);

}  // namespace crossfuse
