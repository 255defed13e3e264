// Kernels that are loaded on a device, and the cache through which they get there.
#pragma once

#include <memory>
#include <optional>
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

// Kernels that were compiled ahead of time. Several threads may ask at once.
class KernelStore {
 public:
  virtual ~KernelStore() = default;
  virtual std::optional<absl::string_view> Find(const Device& device,
                                                const KernelVariant& request) const = 0;
};
// It is consulted for as long as it lives.
void AddKernelStore(std::weak_ptr<const KernelStore> store);

// Takes each from memory, a store or the disk, or else compiles it. Equal requests are served once,
// and the others side by side.
std::vector<absl::StatusOr<Executable>> GetExecutables(Device& device,
                                                       absl::Span<const KernelVariant> requests);

// All but the request that a compiled kernel depends on. A rebuilt plugin is another plugin.
absl::StatusOr<std::string> CompilerKey(const Device& device);

}  // namespace crossfuse
