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

struct KernelVariant {
  absl::string_view kernel;
  std::string variant;
};

// Takes each from memory, or else from disk, or else compiles it. Equal requests are served once,
// and the others side by side.
absl::StatusOr<std::vector<Executable>> GetExecutables(Device& device,
                                                       absl::Span<const KernelVariant> requests);

}  // namespace crossfuse
