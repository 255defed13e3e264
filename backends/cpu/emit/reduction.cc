#include "emit/reduction.h"

#include "emit/ops.h"

namespace crossfuse::cpu {

Reducer::Reducer(const Frame& frame, int stage)
    : ir_(frame.ir()),
      stage_(frame.section().stages[stage]),
      dtype_(frame.nest().OperandType(stage)),
      total_dtype_(frame.nest().TotalTypes(stage).front()),
      position_dtype_(frame.nest().TotalTypes(stage).back()) {
  if (stage_.operands.size() < 2) return;
  const Section& section = frame.section();
  Expr count = 0;
  for (int axis : frame.nest().Loops(section.inner_axes())) {
    count = count * section.extents[axis] + section.axis(axis);
  }
  counts_up_ = section.body[stage_.operands[1]].index == count;
}

// It loses every tie.
Value* Reducer::NoPosition() const { return ir_.Constant(Literal::Highest(position_dtype_)); }

Partial Reducer::Start(int lanes) const {
  Partial start = {ir_.Constant(Identity(stage_.combiner, dtype_))};
  if (stage_.operands.size() == 2) start.push_back(NoPosition());
  for (Value*& value : start) value = ir_.Splat(value, lanes);
  return start;
}

Partial Reducer::ToTotal(Partial partial) const {
  partial[0] = EmitOp(ir_, Op::kCast, dtype_, total_dtype_, {partial[0]});
  return partial;
}

Partial Reducer::ToResults(Partial total) const {
  total[0] = EmitOp(ir_, Op::kCast, total_dtype_, dtype_, {total[0]});
  if (total.size() == 2) {
    Value* none = ir_.CreateICmpEQ(total[1], ir_.Splat(NoPosition(), LaneCount(total[1])));
    total[1] = ir_.CreateSelect(none, Ir::Int(total[1], 0), total[1]);
    total[1] = EmitOp(ir_, Op::kCast, position_dtype_, DType::kI64, {total[1]});
  }
  return total;
}

Partial Reducer::Operands(const Point& point) const {
  Partial operands;
  for (int32_t i : stage_.operands) {
    operands.push_back(ir_.Splat(point.Get(i), point.lanes().count));
  }
  if (operands.size() == 2) {
    operands[1] = EmitOp(ir_, Op::kCast, DType::kI64, position_dtype_, {operands[1]});
  }
  return operands;
}

Partial Reducer::ActiveOperands(const Point& point, int lanes) const {
  const int count = point.lanes().count;
  const Partial start = Start(count);
  Partial operands = Operands(point);
  for (size_t i = 0; i < operands.size(); ++i) {
    std::vector<Value*> parts(lanes / count, start[i]);
    Value* mask = point.lanes().mask;
    parts[0] = mask ? ir_.CreateSelect(mask, operands[i], start[i]) : operands[i];
    operands[i] = ir_.Concat(parts);
  }
  return operands;
}

Partial Reducer::Merge(const Partial& earlier, const Partial& later) const {
  return Combine(earlier, later, false);
}

// A lane that meets only the identity keeps no position. If all do, the answer is the first, 0.
Partial Reducer::Accumulate(const Partial& earlier, const Partial& later) const {
  return Combine(earlier, later, counts_up_);
}

Partial Reducer::Combine(const Partial& earlier, const Partial& later, bool in_order) const {
  Value* a = earlier[0];
  Value* b = later[0];
  if (earlier.size() == 1) return {EmitCombine(ir_, stage_.combiner, dtype_, a, b)};
  const auto compare = [&](Op op, Value* x, Value* y) {
    return EmitOp(ir_, op, dtype_, DType::kBool, {x, y});
  };
  const bool maximum = stage_.combiner == Combiner::kArgMax;
  Value* low = maximum ? a : b;
  Value* high = maximum ? b : a;
  Value* wins = IsFloat(dtype_)
                    ? ir_.CreateAnd(ir_.CreateFCmpULT(low, high), ir_.CreateFCmpORD(a, a))
                    : compare(Op::kLt, low, high);
  if (!in_order) {
    Value* ties = compare(Op::kEq, a, b);
    if (IsFloat(dtype_)) ties = ir_.CreateOr(ties, ir_.CreateFCmpUNO(b, b));
    wins = ir_.CreateOr(wins, ir_.CreateAnd(ties, ir_.CreateICmpSLT(later[1], earlier[1])));
  }
  return {ir_.CreateSelect(wins, b, a), ir_.CreateSelect(wins, later[1], earlier[1])};
}

Partial Reducer::Fold(Partial partial) const {
  for (int half = LaneCount(partial[0]) / 2; half > 0; half /= 2) {
    Partial low, high;
    for (Value* value : partial) {
      low.push_back(ir_.Extract(value, 0, half));
      high.push_back(ir_.Extract(value, half, half));
    }
    partial = Merge(low, high);
  }
  return partial;
}

Partial Reducer::Prefix(Partial total) const {
  const int lanes = LaneCount(total[0]);
  Value* start = StartTotal(lanes)[0];
  std::vector<int> picks(lanes);
  for (int shift = 1; shift < lanes; shift *= 2) {
    for (int i = 0; i < lanes; ++i) picks[i] = i < shift ? lanes + i : i - shift;
    total = Merge({ir_.CreateShuffleVector(total[0], start, picks)}, total);
  }
  return total;
}

}  // namespace crossfuse::cpu
