// The values that fusion starts from.
//
// A root is a value that would be stored if nothing were fused. Every other node is computed
// inside each root that uses it, which needs no search: it is used at one index of one root, or it
// costs less to compute again than to store. One kernel for each root is always a valid plan.
#pragma once

#include <vector>

#include "compiler/dag.h"

namespace crossfuse {

// With `inline_work` off, everything but views and constants is a root.
std::vector<bool> ChooseRoots(const Dag& dag, int max_arguments, bool inline_work);

// The operands whose values a kernel needs in order to compute the node.
absl::Span<const Value> ComputedFrom(const DagNode& node);

}  // namespace crossfuse
