#include <algorithm>
#include <numeric>

#include "compiler/passes.h"

namespace crossfuse {
namespace {

// Shorter rows would leave partial results that cost as much as another pass.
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
      if (node.kind != NodeKind::kPointwise && node.kind != NodeKind::kReshape &&
          node.kind != NodeKind::kMaterialize) {
        continue;
      }
      for (Value operand : node.operands) {
        if (dag[operand].kind != NodeKind::kBroadcast &&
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
  while (dag[x].kind == NodeKind::kReshape || dag[x].kind == NodeKind::kPermute) {
    x = dag[x].operands[0];
  }
  reduce.dims.resize(dag[x].rank());
  std::iota(reduce.dims.begin(), reduce.dims.end(), 0);
  return reduce;
}

Value Cast(Dag& dag, Value x, DType dtype, int origin) {
  if (dag[x].dtype == dtype) return x;
  return dag.Append({{NodeKind::kPointwise, dtype, dag[x].shape, {x}, Op::kCast}, origin});
}

// Partial results stay in the type in which they are accumulated.
Value InSteps(Dag& dag, const DagNode& reduce, const Dims& first) {
  DagNode rows = reduce, rest = reduce;
  rows.dtype = rest.dtype = ComputeType(reduce.dtype);
  rows.operands = {Cast(dag, reduce.operands[0], rows.dtype, reduce.origin)};
  rows.dims = first;
  rows.shape.clear();
  rest.dims.clear();
  const Shape shape = dag[reduce.operands[0]].shape;
  for (int d = 0; d < std::ssize(shape); ++d) {
    if (Contains(first, d)) continue;
    if (Contains(reduce.dims, d)) rest.dims.push_back(rows.rank());
    rows.shape.push_back(shape[d]);
  }
  rest.operands = {dag.Append(std::move(rows))};
  return Cast(dag, dag.Append(std::move(rest)), reduce.dtype, reduce.origin);
}

class Splitter {
 public:
  explicit Splitter(const Dag& old) : old_(old), families_(old), rows_(old.size()) {
    for (const DagNode& node : old.nodes) {
      if (!old.IsStage(node)) continue;
      std::vector<Mask>& known = rows_[families_.Of(node.operands[0])];
      const Mask mask = MaskOf(old[node.operands[0]].shape, node.dims);
      if (std::ranges::count(known, mask) == 0) known.push_back(mask);
    }
  }

  Dag Run() {
    return Rebuild(old_, [&](Dag& dag, DagNode node, int id) {
      const bool divisible =
          node.kind == NodeKind::kReduce && node.reduction <= Reduction::kMax && dag.IsStage(node);
      const Dims first = divisible ? FirstStep(WithoutViews(old_, old_[id])) : Dims();
      return first.empty() ? dag.Append(std::move(node))
                           : InSteps(dag, WithoutViews(dag, std::move(node)), first);
    });
  }

 private:
  // The longest rows that another stage of the family has within this one's. Empty if none.
  Dims FirstStep(const DagNode& reduce) {
    const Shape& shape = old_[reduce.operands[0]].shape;
    const Mask own = MaskOf(shape, reduce.dims);
    Dims best;
    double longest = kShortestRow - 1;
    for (Mask other : rows_[families_.Of(reduce.operands[0])]) {
      if (other == own || (other & ~own) != 0) continue;
      Dims dims;
      double length = 1;
      for (int d : reduce.dims) {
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
