#include "compiler/dag.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace crossfuse {

Value Dag::Append(DagNode node) {
  nodes.push_back(std::move(node));
  return {size() - 1};
}

int Dag::Owner(int id) const {
  id = Source(id);
  while (nodes[id].into.valid()) id = nodes[id].into.id;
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

Expr Dag::ReducedCount(const DagNode& reduce) const {
  Expr count = 1;
  for (int d : reduce.dims) count = count * (*this)[reduce.operands[0]].shape[d];
  return count;
}

bool Dag::IsUnrolled(const DagNode& reduce) const {
  constexpr int kLongestSide = 4, kLargestWindow = 16;
  if (reduce.kind != NodeKind::kReduce || reduce.reduction > Reduction::kArgMax) return false;
  auto is_short = [&](int d) { return (*this)[reduce.operands[0]].shape[d].max() <= kLongestSide; };
  const Expr count = ReducedCount(reduce);
  return count.is_constant() && count.constant() <= kLargestWindow &&
         std::ranges::all_of(reduce.dims, is_short);
}

bool Dag::IsStage(const DagNode& node) const {
  return node.kind == NodeKind::kScan || (node.kind == NodeKind::kReduce && !IsUnrolled(node));
}

bool Contains(const Dims& dims, int dim) { return std::ranges::find(dims, dim) != dims.end(); }

bool IsEmpty(const Shape& shape) { return std::ranges::find(shape, Expr(0)) != shape.end(); }

Shape WithoutOnes(const Shape& shape) {
  Shape kept = shape;
  std::erase(kept, Expr(1));
  return kept;
}

std::string ToString(const Dag& dag) {
  auto exprs = [](const std::vector<Expr>& list) {
    return absl::StrJoin(list, ", ", [](std::string* out, const Expr& e) { *out += ToString(e); });
  };
  std::string out;
  for (int id = 0; id < dag.size(); ++id) {
    const DagNode& node = dag[id];
    absl::StrAppend(&out, "  %", id, ": ", Name(node.dtype), "[", exprs(node.shape), "] = ",
                    node.kind == NodeKind::kPointwise ? Info(node.op).name
                    : node.kind == NodeKind::kReduce  ? Name(node.reduction)
                                                      : Name(node.kind));
    if (node.kind == NodeKind::kConstant) absl::StrAppend(&out, " ", node.literal.ToString());
    if (!node.name.empty()) absl::StrAppend(&out, " ", node.name);
    for (Value operand : node.operands) absl::StrAppend(&out, " %", operand.id);
    if (!node.dims.empty()) absl::StrAppend(&out, " dims ", absl::StrJoin(node.dims, ", "));
    if (!node.sizes.empty()) absl::StrAppend(&out, " at ", exprs(node.sizes));
    if (node.is_buffer() && node.rank() > 0)
      absl::StrAppend(&out, " strides ", exprs(node.strides));
    if (node.into.valid()) absl::StrAppend(&out, " into %", node.into.id);
    if (node.offset != 0) absl::StrAppend(&out, " offset ", ToString(node.offset));
    out += "\n";
  }
  return out;
}

}  // namespace crossfuse
