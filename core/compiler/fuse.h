// Fusion. It starts from one kernel for each root and merges neighbours, those that share the most
// bytes first, wherever the merged group lowers, makes no cycle and is estimated to be cheaper.
// A stored value is then dropped if its readers can compute it for less.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "compiler/cost.h"
#include "compiler/dag.h"
#include "compiler/lower.h"

namespace crossfuse {

struct FusionOptions {
  int max_arguments = 64;
  bool enabled = true;  // Off, each op has a kernel of its own.
};

// One section, or one call.
struct Group {
  std::vector<int> members;  // Its roots or its call, ascending.
  Lowered lowered;
  Cost cost;
  std::vector<int> after;  // The groups that must have ended before it starts.
  std::string boundary;    // Why it is not one with a group that feeds it.
};

absl::StatusOr<std::vector<Group>> Fuse(const Dag& dag, const FusionOptions& options);

}  // namespace crossfuse
