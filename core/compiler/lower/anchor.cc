#include "compiler/lower/anchor.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"

namespace crossfuse {

std::vector<int> FindComputed(const Dag& dag, const std::vector<bool>& is_root,
                              absl::Span<const int> members) {
  std::vector<int> computed(members.begin(), members.end());
  absl::flat_hash_set<int> seen;
  for (size_t next = 0; next < computed.size(); ++next) {
    for (Value operand : ComputedFrom(dag[computed[next]])) {
      if (!is_root[operand.id] && !dag[operand].only_in_memory() &&
          seen.insert(operand.id).second) {
        computed.push_back(operand.id);
      }
    }
  }
  std::ranges::sort(computed);
  return computed;
}

Domain::Weights FindWeights(const Dag& dag, const std::vector<bool>& is_root,
                            absl::Span<const int> computed) {
  Domain::Weights weights;
  absl::flat_hash_set<int> scores;
  for (int id : computed) {
    const DagNode& node = dag[id];
    const auto first =
        std::ranges::find_if(node.operands, [&](Value x) { return scores.contains(x.id); });
    const bool scored = first != node.operands.end();
    if (!is_root[id] && (scored || node.is<ir::Contract>())) scores.insert(id);
    if (node.is<ir::SoftmaxContract>()) weights[id] = 0;
    if (node.is<ir::Contract>() && scored) weights[id] = first != node.operands.begin();
  }
  return weights;
}

// A sort or the end of a chain fixes the rows and the columns, and a scan their order. Otherwise
// the largest reduction does, and of two that cross, the one along contiguous memory gets the rows.
// Failing those, a product does, since its rows and columns must stay on axes of their own.
int ChooseAnchor(const Dag& dag, absl::Span<const int> members, absl::Span<const int> stored,
                 const Domain::Weights& weights) {
  auto rank = [&](int id) {
    const DagNode& node = dag[id];
    if (weights.contains(id)) return std::tuple(IsLogSumExp(node) ? 6 : 7, dag.Elements(id), 0.0);
    if (!dag.IsStage(node)) {
      const int need = node.is<ir::Scatter>()    ? 5
                       : node.is<ir::Contract>() ? 2
                                                 : std::ranges::binary_search(stored, id);
      return std::tuple(need, dag.Elements(id), 0.0);
    }
    if (node.is<ir::ArgSort>()) return std::tuple(8, dag.Elements(id), 0.0);
    const DagNode& operand = dag[node.operands[0]];
    double stride = kMaxElements;
    for (int d : node.stage_dims()) {
      if (operand.shape[d] != 1) stride = std::min(stride, dag.Hint(operand.strides[d]));
    }
    return std::tuple(node.is<ir::Scan>() ? 4 : 3, dag.Elements(node.operands[0].id), -stride);
  };
  return *std::ranges::max_element(members, {}, rank);
}

}  // namespace crossfuse
