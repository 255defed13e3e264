// Turns a group of roots into one section. This is also the only test of whether they can be fused.
//
// It walks back from the stores. A view turns the index of its result into that of its operand, a
// pad or a concatenation adds a guard, and a reduction becomes a stage:
//
//   %1: f32[6, 4] = permute %0 dims [1, 0]        parallel i0 < 6, inner i1 < 4
//   %2: f32[6] = reduce sum %1 dims [1]      =>   v0 = load b0[i1*6 + i0]
//   %3 = materialize %2                           v1 = result 0 of stage 0, the sum of v0 over each
//   row
//                                                 store for each row b1[i0] = v1
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "compiler/ir/dag.h"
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
