#include <algorithm>
#include <optional>

#include "compiler/passes.h"

namespace crossfuse {
namespace {

// The dim of a broadcast's operand that becomes `dim`. Nothing if it repeats along that.
std::optional<int> SourceDim(const Dag& dag, const DagNode& broadcast, int dim) {
  const int from = std::ranges::find(broadcast.dims, dim) - broadcast.dims.begin();
  const Shape& shape = dag[broadcast.operands[0]].shape;
  return from < std::ssize(shape) && shape[from] != 1 ? std::optional(from) : std::nullopt;
}

bool RepeatsAlong(const Dag& dag, Value x, int dim) {
  return dag[x].kind == NodeKind::kBroadcast && !SourceDim(dag, dag[x], dim);
}

bool CountsAlong(const Dag& dag, Value x, int dim) {
  const DagNode& node = dag[x];
  if (node.kind == NodeKind::kIota) return node.dims[0] == dim;
  if (node.kind == NodeKind::kBroadcast) {
    const std::optional<int> from = SourceDim(dag, node, dim);
    return from && CountsAlong(dag, node.operands[0], *from);
  }
  return node.kind == NodeKind::kReshape && Product(node.shape) == node.shape[dim] &&
         dag[node.operands[0]].rank() == 1 && CountsAlong(dag, node.operands[0], 0);
}

bool IsZero(const Dag& dag, Value x) {
  while (dag[x].is_view()) x = dag[x].operands[0];
  return dag[x].kind == NodeKind::kConstant && dag[x].literal.bits == 0;
}

bool Is(const DagNode& node, Op op) { return node.kind == NodeKind::kPointwise && node.op == op; }

// sum(cast(select(iota == position, value, 0))), with any number of casts.
struct OneHot {
  Value position, value;
  std::vector<DType> casts;  // The last first.
};

std::optional<OneHot> Match(const Dag& dag, const DagNode& sum) {
  if (sum.kind != NodeKind::kReduce || sum.reduction != Reduction::kSum || sum.dims.size() != 1 ||
      !dag.IsStage(sum) || dag.ReducedCount(sum).min() < 1) {
    return std::nullopt;
  }
  const int dim = sum.dims[0];
  std::vector<DType> casts;
  const DagNode* choice = &dag[sum.operands[0]];
  for (; Is(*choice, Op::kCast); choice = &dag[choice->operands[0]]) casts.push_back(choice->dtype);
  if (!Is(*choice, Op::kSelect) || !RepeatsAlong(dag, choice->operands[1], dim) ||
      !IsZero(dag, choice->operands[2]) || !Is(dag[choice->operands[0]], Op::kEq)) {
    return std::nullopt;
  }
  const std::vector<Value>& sides = dag[choice->operands[0]].operands;
  for (int side : {0, 1}) {
    if (CountsAlong(dag, sides[side], dim) && RepeatsAlong(dag, sides[1 - side], dim))
      return OneHot{sides[1 - side], choice->operands[1], casts};
  }
  return std::nullopt;
}

Value Fold(Dag& dag, const DagNode& sum, const OneHot& hot) {
  auto append = [&](Node node) { return dag.Append({std::move(node), sum.origin}); };
  auto apply = [&](Op op, DType dtype, std::vector<Value> operands) {
    return append({NodeKind::kPointwise, dtype, sum.shape, std::move(operands), op});
  };
  auto fill = [&](Node scalar) {
    const DType dtype = scalar.dtype;
    const Value x = append(std::move(scalar));
    return sum.shape.empty() ? x : append({NodeKind::kBroadcast, dtype, sum.shape, {x}});
  };
  auto zero = [&](DType dtype) {
    return fill({.kind = NodeKind::kConstant, .dtype = dtype, .literal = {dtype, 0}});
  };
  auto once = [&](Value x) {
    Node first{NodeKind::kSlice, dag[x].dtype, dag[x].shape, {x}};
    first.shape[sum.dims[0]] = 1;
    first.sizes.assign(first.rank(), 0);
    first.steps.assign(first.rank(), 1);
    return append({NodeKind::kReshape, first.dtype, sum.shape, {append(first)}});
  };
  const Value position = once(hot.position);
  const Value count =
      fill({.kind = NodeKind::kSize, .dtype = DType::kI64, .sizes = {dag.ReducedCount(sum)}});
  const Value inside = apply(Op::kAnd, DType::kBool,
                             {apply(Op::kLe, DType::kBool, {zero(DType::kI64), position}),
                              apply(Op::kLt, DType::kBool, {position, count})});
  Value value = once(hot.value);
  for (auto to = hot.casts.rbegin(); to != hot.casts.rend(); ++to)
    value = apply(Op::kCast, *to, {value});
  // The zeros beside it make a negative zero positive.
  const Value none = zero(sum.dtype);
  return apply(Op::kSelect, sum.dtype, {inside, apply(Op::kAdd, sum.dtype, {value, none}), none});
}

}  // namespace

Dag FoldOneHotSums(const Dag& old) {
  return Rebuild(old, [](Dag& dag, DagNode node, int) {
    const std::optional<OneHot> hot = Match(dag, node);
    return hot ? Fold(dag, node, *hot) : dag.Append(std::move(node));
  });
}

}  // namespace crossfuse
