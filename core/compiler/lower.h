// Turns a group of roots into one section. This is also the only test of whether they can be fused.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "compiler/dag.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

struct Lowered {
  // Its symbols are the plan's, and its scalars are numbered as the graph's. The tag of each check
  // that can fail is its node's origin.
  Section section;
  std::vector<Buffer> buffers;
  std::vector<int> owners;    // For each buffer, the node that owns its memory.
  std::vector<int> computed;  // The nodes that it computes, ascending.
};

// `members` are the group's roots and `stored` those of them that must reach memory, both
// ascending. Other roots are loaded. The error says why the members cannot share a section; one
// root always can.
absl::StatusOr<Lowered> Lower(const Dag& dag, const std::vector<bool>& is_root,
                              absl::Span<const int> members, absl::Span<const int> stored);

}  // namespace crossfuse
