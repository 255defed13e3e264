// Cuts each section into phases, which run one after another.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tile/phase.h"

namespace crossfuse::tile {

struct Plan {
  Context context;
  std::vector<std::vector<Phase>> sections;
  std::vector<Expr> workspace_offsets;  // Of the buffers that follow the kernel's own.
  Expr workspace_bytes;
  std::string key;
};

// The first makes each choice from the sizes, and the second reads it from the first one's key.
Plan ChoosePlan(const Kernel& kernel, absl::Span<const int64_t> symbols,
                const DeviceProperties& device, const Dialect& dialect);
absl::StatusOr<Plan> ReadPlan(const Kernel& kernel, absl::string_view key,
                              const DeviceProperties& device, const Dialect& dialect);

}  // namespace crossfuse::tile
