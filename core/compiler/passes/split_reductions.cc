#include <algorithm>
#include <numeric>

#include "compiler/ir/builder.h"
#include "compiler/passes/passes.h"

namespace crossfuse {
namespace {

// Shorter rows would leave partial results that cost as much as another sweep.
constexpr double kShortestRow = 16;

// A set of a shape's dims, which counts only those whose size is not 1.
using Mask = uint32_t;

Mask MaskOf(const Shape& shape, const Dims& dims) {
  Mask mask = 0;
  for (int d = 0, bit = 0; d < std::ssize(shape); ++d) {
    if (shape[d] != 1) mask |= Mask{Contains(dims, d)} << bit++;
  }
  return mask;
}

// Values that pointwise ops connect, and which one kernel could therefore compute side by side.
class Families {
 public:
  explicit Families(const Dag& dag) : parents_(dag.size()) {
    std::iota(parents_.begin(), parents_.end(), 0);
    for (int id = 0; id < dag.size(); ++id) {
      const DagNode& node = dag[id];
      if (!node.is<ir::Pointwise, ir::Reshape, ir::Materialize>()) {
        continue;
      }
      for (Value operand : node.operands) {
        if (!dag[operand].is<ir::Broadcast>() &&
            WithoutOnes(dag[operand].shape) == WithoutOnes(node.shape)) {
          parents_[Of({id})] = Of(operand);
        }
      }
    }
  }

  int Of(Value x) {
    int id = x.id;
    while (parents_[id] != id) id = parents_[id] = parents_[parents_[id]];
    return id;
  }

 private:
  std::vector<int> parents_;
};

// The order of the elements does not matter to a reduction of them all.
DagNode WithoutViews(const Dag& dag, DagNode reduce) {
  if (!reduce.shape.empty()) return reduce;
  Value& x = reduce.operands[0];
  while (dag[x].is<ir::Reshape, ir::Permute>()) {
    x = dag[x].operands[0];
  }
  Dims& dims = std::get<ir::Reduce>(reduce.op).dims;
  dims.resize(dag[x].rank());
  std::iota(dims.begin(), dims.end(), 0);
  return reduce;
}

// Partial results stay in the type in which they are accumulated.
Value InSteps(DagBuilder& b, const DagNode& reduce, const Dims& first) {
  const auto& [reduction, all] = *reduce.as<ir::Reduce>();
  const Value x = b.Cast(reduce.operands[0], ComputeType(reduce.dtype));
  Shape partial;
  Dims rest;
  for (int d = 0; d < b[x].rank(); ++d) {
    if (Contains(first, d)) continue;
    if (Contains(all, d)) rest.push_back(std::ssize(partial));
    partial.push_back(b[x].shape[d]);
  }
  const Value rows = b.Unary(ir::Reduce{reduction, first}, x, partial);
  return b.Cast(b.Unary(ir::Reduce{reduction, rest}, rows, reduce.shape), reduce.dtype);
}

class Splitter {
 public:
  explicit Splitter(const Dag& old) : old_(old), families_(old), rows_(old.size()) {
    for (const DagNode& node : old.nodes) {
      if (!old.IsStage(node)) continue;
      std::vector<Mask>& known = rows_[families_.Of(node.operands[0])];
      const Mask mask = MaskOf(old[node.operands[0]].shape, node.stage_dims());
      if (std::ranges::count(known, mask) == 0) known.push_back(mask);
    }
  }

  Dag Run() {
    return Rewrite(old_, [&](DagBuilder& b, const DagNode& node, int id) -> std::optional<Value> {
      const auto* reduce = node.as<ir::Reduce>();
      if (!reduce || !Info(CombinerOf(reduce->reduction)).op || !b.dag().IsStage(node))
        return std::nullopt;
      const Dims first = FirstStep(WithoutViews(old_, old_[id]));
      if (first.empty()) return std::nullopt;
      return InSteps(b, WithoutViews(b.dag(), node), first);
    });
  }

 private:
  // The longest rows that another stage of the family has within this one's. Empty if none.
  Dims FirstStep(const DagNode& reduce) {
    const Shape& shape = old_[reduce.operands[0]].shape;
    const Mask own = MaskOf(shape, reduce.stage_dims());
    Dims best;
    double longest = kShortestRow - 1;
    for (Mask other : rows_[families_.Of(reduce.operands[0])]) {
      if (other == own || (other & ~own) != 0) continue;
      Dims dims;
      double length = 1;
      for (int d : reduce.stage_dims()) {
        if ((MaskOf(shape, {d}) & other) == 0) continue;
        dims.push_back(d);
        length *= old_.Hint(shape[d]);
      }
      if (length > longest) std::tie(longest, best) = std::pair(length, dims);
    }
    return best;
  }

  const Dag& old_;
  Families families_;
  std::vector<std::vector<Mask>> rows_;  // For each family, the dims along which its stages run.
};

}  // namespace

Dag SplitReductions(const Dag& dag) { return Splitter(dag).Run(); }

}  // namespace crossfuse
