// Fusion. It starts from one kernel for each root and merges neighbours, those that share the most
// bytes first, wherever the merged group lowers, makes no cycle and is estimated to be cheaper.
// A stored value is then dropped if its readers can compute it for less.
//
//   root %1 = exp %0                           group 0: %1 %2 %4, one section that loads %0,
//   root %2 = reduce sum %1 dims [1]      =>   keeps %1 and %2 on chip, and stores %4
//   root %4 = materialize (div %1 %2)
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "compiler/compiler.h"
#include "compiler/fusion/cost.h"
#include "compiler/ir/dag.h"
#include "compiler/lower/lower.h"

namespace crossfuse {

// One section, or one external node.
struct Group {
  std::vector<int> members;  // Its roots or that node, ascending.
  Lowered lowered;
  Cost cost;
  std::vector<int> after;  // The groups that must have ended before it starts.
  std::string boundary;    // Why it was not fused with a group that feeds it.
};

absl::StatusOr<std::vector<Group>> Fuse(const Dag& dag, const PlanOptions& options);

absl::Status Verify(const Dag& dag, const std::vector<Group>& groups);
std::string ToString(const Dag& dag, const std::vector<Group>& groups);

}  // namespace crossfuse
