#include <limits>

#include "compiler/ir/builder.h"
#include "compiler/passes/passes.h"
#include "graph/dims.h"

namespace crossfuse {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Value FullLike(DagBuilder& b, Value x, double number) {
  const DType dtype = b[x].dtype;
  return b.Fill(ir::Constant{Literal::FromDouble(dtype, number)}, dtype, Shape(b[x].shape));
}

// Repeats x along one more dim, which comes last.
Value Spread(DagBuilder& b, Value x, const Shape& shape) {
  return b.Unary(ir::Broadcast{FirstDims(b[x].rank())}, x, shape);
}

Value ReduceRows(DagBuilder& b, Reduction reduction, Value x) {
  const Shape rows(b[x].shape.begin(), b[x].shape.end() - 1);
  return b.Unary(ir::Reduce{reduction, {b[x].rank() - 1}}, x, rows);
}

Value MaskAboveDiagonal(DagBuilder& b, Value scores, const Expr& diagonal) {
  const Shape shape = b[scores].shape;
  const int keys = b[scores].rank() - 1;
  const Value ahead = b.Apply(Op::kSub, {b.Append({ir::Iota{keys}, DType::kI64, shape}),
                                         b.Append({ir::Iota{keys - 1}, DType::kI64, shape})});
  const Value kept = b.Apply(Op::kLe, {ahead, b.Fill(ir::Size{diagonal}, DType::kI64, shape)});
  return b.Apply(Op::kSelect, {kept, scores, FullLike(b, scores, -kInfinity)});
}

// Each row's maximum, or 0 where that is -inf.
Value Peak(DagBuilder& b, Value scores) {
  if (Shape shape = b[scores].shape; shape.back().min() < 1) {
    // A maximum needs an element, and a row may have none.
    const DType dtype = b[scores].dtype;
    const Value fill = b.Fill(ir::Constant{Literal::FromDouble(dtype, -kInfinity)}, dtype, {});
    shape.back() = Max(shape.back(), 1);
    scores = b.Append({ir::Pad{std::vector<Expr>(shape.size())}, dtype, shape, {scores, fill}});
  }
  const Value peak = ReduceRows(b, Reduction::kMax, scores);
  const Value is_masked = b.Apply(Op::kEq, {peak, FullLike(b, peak, -kInfinity)});
  return b.Apply(Op::kSelect, {is_masked, FullLike(b, peak, 0), peak});
}

// Its keys and its features each need an axis.
bool IsLeftToKernel(const Dag& dag, const DagNode& node, const PlanOptions& options) {
  const Shape& values = dag[node.operands[1]].shape;
  return options.device.kernel_version >= 2 && !options.refusals.unchained.contains(node.origin) &&
         !options.refusals.unfused.contains(node.origin) && !IsEmpty(dag[node.operands[0]].shape) &&
         values.end()[-2].max() > 1 && values.back().max() > 1;
}

Value Expand(DagBuilder& b, const DagNode& node, const ir::SoftmaxContract& op) {
  Value scores = node.operands[0];
  const Value values = node.operands[1];
  const Shape shape = b[scores].shape;
  if (op.diagonal) scores = MaskAboveDiagonal(b, scores, *op.diagonal);
  const Value peak = Peak(b, scores);
  const Value weights = b.Apply(Op::kExp, {b.Apply(Op::kSub, {scores, Spread(b, peak, shape)})});
  const Value total = ReduceRows(b, Reduction::kSum, weights);
  if (op.log_sum_exp) return b.Apply(Op::kAdd, {peak, b.Apply(Op::kLog, {total})});

  Dims swapped = FirstDims(op.batch + 2);
  Shape transposed = b[values].shape;
  std::swap(swapped[op.batch], swapped.back());
  std::swap(transposed[op.batch], transposed.back());
  const Value rounded = b.Cast(weights, b[values].dtype);
  const Value columns = b.Unary(ir::Permute{swapped}, values, transposed);
  const Value sums =
      b.Append({ir::Contract{op.batch, 1}, node.dtype, node.shape, {rounded, columns}});
  const Value divisor = Spread(b, total, node.shape), zero = FullLike(b, sums, 0);
  return b.Apply(Op::kSelect,
                 {b.Apply(Op::kEq, {divisor, zero}), zero, b.Apply(Op::kDiv, {sums, divisor})});
}

}  // namespace

Dag ExpandSoftmax(const Dag& dag, const PlanOptions& options) {
  return Rewrite(dag, [&](DagBuilder& b, const DagNode& node, int) -> std::optional<Value> {
    const auto* op = node.as<ir::SoftmaxContract>();
    if (!op || IsLeftToKernel(b.dag(), node, options)) return std::nullopt;
    return Expand(b, node, *op);
  });
}

}  // namespace crossfuse
