// What a group of roots computes, and which of them gives the section its axes.
#pragma once

#include <vector>

#include "compiler/lower/domain.h"

namespace crossfuse {

// The members, and all that they need back to other roots and memory. Ascending.
std::vector<int> FindComputed(const Dag& dag, const std::vector<bool>& is_root,
                              absl::Span<const int> members);

// A product ends a chain if it is a softmax's, or if an operand comes from scores that are no root.
Domain::Weights FindWeights(const Dag& dag, const std::vector<bool>& is_root,
                            absl::Span<const int> computed);

int ChooseAnchor(const Dag& dag, absl::Span<const int> members, absl::Span<const int> stored,
                 const Domain::Weights& weights);

inline bool IsLogSumExp(const DagNode& node) {
  return node.is<ir::SoftmaxContract>() && node.as<ir::SoftmaxContract>()->log_sum_exp;
}

}  // namespace crossfuse
