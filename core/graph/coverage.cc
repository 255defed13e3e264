#include "crossfuse/internal/coverage.h"

#include <algorithm>

namespace crossfuse {
namespace {

// Whether computing all of `node` reads all of its operand at `position`.
bool ReadsAll(const Graph& graph, const Node& node, size_t position) {
  const Node& operand = graph.node(node.operands[position]);
  switch (node.kind) {
    case NodeKind::kSlice: return node.shape == operand.shape;
    case NodeKind::kWindow: {
      const Expr &count = node.shape[node.dims[0]], &size = node.shape.back();
      const int64_t step = node.steps[0];
      return node.steps[1] == 1 && size.min() >= step && count.min() >= 1 &&
             (count - 1) * step + size == operand.shape[node.dims[0]];
    }
    case NodeKind::kGather: return position > 0;
    case NodeKind::kSoftmaxContract: return false;  // A kernel may skip masked terms.
    case NodeKind::kPad:
      for (int d = 0; d < operand.rank(); ++d) {
        const Expr &low = node.sizes[d], high = node.shape[d] - operand.shape[d] - low;
        if (!IsNonNegative(low) || !IsNonNegative(high)) return false;
      }
      return position == 0;
    default: return true;
  }
}

}  // namespace

std::vector<bool> FindFullyComputed(const Graph& graph) {
  std::vector<bool> used(graph.size()), full(graph.size());
  for (Value root : graph.outputs()) used[root.id] = full[root.id] = true;
  for (Value root : graph.calls()) used[root.id] = full[root.id] = true;
  for (const InputUpdate& root : graph.updates()) used[root.value.id] = full[root.value.id] = true;
  for (int id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph.node(id);
    if (!used[id] || std::ranges::count(node.shape, Expr(0)) > 0) continue;
    // A scatter is built in memory, however little of it is read.
    if (node.kind == NodeKind::kScatter) full[id] = true;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      used[node.operands[i].id] = true;
      if (full[id] && ReadsAll(graph, node, i)) full[node.operands[i].id] = true;
    }
  }
  return full;
}

}  // namespace crossfuse
