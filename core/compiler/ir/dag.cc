#include "compiler/ir/dag.h"

#include <algorithm>

namespace crossfuse {

Value DagNode::target() const {
  if (const auto* store = as<ir::StoreInto>()) return store->target;
  return is<ir::Scatter>() ? as<ir::Scatter>()->input : Value{};
}

Expr DagNode::offset() const {
  if (const auto* store = as<ir::StoreInto>()) return store->offset;
  if (const auto* scatter = as<ir::Scatter>()) return scatter->offset;
  return is<ir::Alias>() ? as<ir::Alias>()->offset : 0;
}

Dims DagNode::stage_dims() const {
  if (const auto* sort = as<ir::ArgSort>()) return {sort->dim};
  return is<ir::Scan>() ? Dims{as<ir::Scan>()->dim} : as<ir::Reduce>()->dims;
}

Value Dag::Append(DagNode node) {
  nodes.push_back(std::move(node));
  return {size() - 1};
}

DagNode Dag::Unary(ir::Operation op, Value x, Shape shape, int origin) const {
  return {std::move(op), (*this)[x].dtype, std::move(shape), {x}, origin};
}

int Dag::Owner(int id) const {
  id = Source(id);
  while (nodes[id].target().valid()) id = nodes[id].target().id;
  return id;
}

double Dag::Elements(int id) const {
  double count = 1;
  for (const Expr& size : nodes[id].shape) count *= Hint(size);
  return count;
}

double Dag::Bytes(int id) const {
  const DagNode& node = nodes[id];
  double bytes = ByteSize(node.dtype);
  for (int d = 0; d < node.rank(); ++d) {
    if (node.strides.empty() || node.strides[d] != 0) bytes *= Hint(node.shape[d]);
  }
  return bytes;
}

Shape Dag::ReducedSizes(const DagNode& reduce) const {
  const Shape& all = (*this)[reduce.operands[0]].shape;
  if (const auto* contract = reduce.as<ir::Contract>()) {
    return {all.end() - contract->summed, all.end()};
  }
  Shape sizes;
  for (int d : reduce.as<ir::Reduce>()->dims) sizes.push_back(all[d]);
  return sizes;
}

bool Dag::IsUnrolled(const DagNode& node) const {
  constexpr int kLongestSide = 4, kLargestWindow = 16;
  const auto* reduce = node.as<ir::Reduce>();
  if (!reduce || CombinerOf(reduce->reduction) == Combiner::kMoments) return false;
  const Shape sizes = ReducedSizes(node);
  if (std::ranges::any_of(sizes, [](const Expr& size) { return size.max() > kLongestSide; }))
    return false;
  const Expr count = Product(sizes);
  return count.is_constant() && count.constant() <= kLargestWindow;
}

bool Dag::IsStage(const DagNode& node) const {
  return node.is<ir::Scan, ir::ArgSort, ir::Reduce>() && !IsUnrolled(node);
}

absl::Span<const Value> ComputedFrom(const DagNode& node) {
  if (node.only_in_memory()) return {};
  return absl::MakeConstSpan(node.operands).subspan(node.is<ir::Scatter>() ? 1 : 0);
}

bool Contains(const Dims& dims, int dim) { return std::ranges::find(dims, dim) != dims.end(); }

bool IsEmpty(const Shape& shape) { return std::ranges::find(shape, Expr(0)) != shape.end(); }

Shape WithoutOnes(const Shape& shape) {
  Shape kept = shape;
  std::erase(kept, Expr(1));
  return kept;
}

}  // namespace crossfuse
