#include <algorithm>
#include <optional>

#include "compiler/ir/builder.h"
#include "compiler/ir/views.h"
#include "compiler/passes/passes.h"

namespace crossfuse {
namespace {

bool RepeatsAlong(const Dag& dag, Value x, int dim) {
  return dag[x].is<ir::Broadcast>() &&
         std::ranges::count(*MapDims(dag, dag[x]), dim, &DimMap::dim) == 0;
}

// Whether each element is its own position along `dim`.
bool CountsAlong(const Dag& dag, Value x, int dim) {
  const DagNode& node = dag[x];
  if (const auto* iota = node.as<ir::Iota>()) return iota->dim == dim;
  const auto map = node.is<ir::Broadcast, ir::Reshape>() ? MapDims(dag, node) : std::nullopt;
  if (!map) return false;
  const auto from = std::ranges::find(*map, dim, &DimMap::dim);
  return from != map->end() && CountsAlong(dag, node.operands[0], from - map->begin());
}

bool IsZero(const Dag& dag, Value x) {
  while (dag[x].is_view()) x = dag[x].operands[0];
  return dag[x].is<ir::Constant>() && dag[x].as<ir::Constant>()->value.bits == 0;
}

// sum(cast(select(iota == position, value, 0))), with any number of casts.
struct OneHot {
  Value position, value;
  std::vector<DType> casts;  // The last first.
};

std::optional<OneHot> FindOneHot(const Dag& dag, const DagNode& sum) {
  const auto* reduce = sum.as<ir::Reduce>();
  if (!reduce || reduce->reduction != Reduction::kSum || reduce->dims.size() != 1 ||
      !dag.IsStage(sum) || dag.ReducedCount(sum).min() < 1) {
    return std::nullopt;
  }
  const int dim = reduce->dims[0];
  std::vector<DType> casts;
  const DagNode* choice = &dag[sum.operands[0]];
  for (; choice->is(Op::kCast); choice = &dag[choice->operands[0]]) casts.push_back(choice->dtype);
  if (!choice->is(Op::kSelect) || !RepeatsAlong(dag, choice->operands[1], dim) ||
      !IsZero(dag, choice->operands[2]) || !dag[choice->operands[0]].is(Op::kEq)) {
    return std::nullopt;
  }
  const std::vector<Value>& sides = dag[choice->operands[0]].operands;
  for (int side : {0, 1}) {
    if (CountsAlong(dag, sides[side], dim) && RepeatsAlong(dag, sides[1 - side], dim))
      return OneHot{sides[1 - side], choice->operands[1], casts};
  }
  return std::nullopt;
}

Value Fold(DagBuilder& b, const DagNode& sum, const OneHot& hot) {
  auto zero = [&](DType dtype) { return b.Fill(ir::Constant{{dtype, 0}}, dtype, sum.shape); };
  auto once = [&](Value x) {
    Shape shape = b[x].shape;
    shape[sum.stage_dims()[0]] = 1;
    const ir::Slice first{std::vector<Expr>(shape.size(), 0),
                          std::vector<int64_t>(shape.size(), 1)};
    return b.Unary(ir::Reshape{}, b.Unary(first, x, shape), sum.shape);
  };
  const Value position = once(hot.position);
  const Value count = b.Fill(ir::Size{b.dag().ReducedCount(sum)}, DType::kI64, sum.shape);
  const Value inside = b.Apply(Op::kAnd, {b.Apply(Op::kLe, {zero(DType::kI64), position}),
                                          b.Apply(Op::kLt, {position, count})});
  Value value = once(hot.value);
  for (auto to = hot.casts.rbegin(); to != hot.casts.rend(); ++to) value = b.Cast(value, *to);
  // The zeros beside it make a negative zero positive.
  const Value none = zero(sum.dtype);
  return b.Apply(Op::kSelect, {inside, b.Apply(Op::kAdd, {value, none}), none});
}

}  // namespace

Dag FoldOneHotSums(const Dag& old) {
  return Rewrite(old, [](DagBuilder& b, const DagNode& node, int) {
    const std::optional<OneHot> hot = FindOneHot(b.dag(), node);
    return hot ? std::optional(Fold(b, node, *hot)) : std::nullopt;
  });
}

}  // namespace crossfuse
