// From fused groups to launches.
#pragma once

#include <vector>

#include "compiler/fuse.h"
#include "compiler/plan.h"

namespace crossfuse {

// Puts the groups in an order that stays close to the program's, and packs independent sections
// into shared launches. Each batch is one launch or one call.
absl::StatusOr<std::vector<std::vector<int>>> OrderGroups(const Dag& dag,
                                                          const std::vector<Group>& groups,
                                                          const FusionOptions& options);

// One kernel for the groups. Its buffers, scalars and symbols are numbered by first use, so that
// equal work gives equal bytes, and whatever the host can work out is passed as a symbol.
// Launch::buffers holds nodes, not yet slots.
Launch MakeLaunch(const Dag& dag, std::vector<Group> groups, const Numerics& numerics);

}  // namespace crossfuse
