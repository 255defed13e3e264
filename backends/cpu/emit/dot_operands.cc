#include "emit/dot_operands.h"

#include "emit/multiply.h"
#include "emit/ops.h"

namespace crossfuse::cpu {

DotOperands::DotOperands(Frame& frame)
    : frame_(frame),
      ir_(frame.ir()),
      section_(frame.section()),
      a_(section_.stages[0].operands[0]),
      work_(Slice(section_, {a_})),
      multiply_(ChooseMultiply(ir_.target(), section_.body[a_].dtype,
                               section_.body[section_.stages[0].operands[1]].dtype, true)),
      table_(FindNibbleTable(frame, a_)) {}

void DotOperands::Step(std::vector<Point> points, absl::Span<llvm::AllocaInst* const> sums) const {
  std::vector<Value*> as;
  for (Point& point : points) {
    if (table_) LookUp(*table_, point);
    as.push_back(Converted(point, a_));
  }
  const size_t columns = section_.stages.size();
  for (size_t column = 0; column < columns; ++column) {
    Value* b = Converted(points[0], section_.stages[column].operands[1]);
    for (size_t i = 0; i < points.size(); ++i) {
      llvm::AllocaInst* sum = sums[i * columns + column];
      ir_.CreateStore(EmitMultiply(ir_, multiply_, ir_.Get(sum), as[i], b), sum);
    }
  }
}

Value* DotOperands::Converted(Point& point, int32_t id) const {
  point.Compute({id});
  Value* x =
      ir_.Splat(EmitOp(ir_, Op::kCast, section_.body[id].dtype, multiply_.a, {point.Get(id)}),
                point.lanes().count);
  Value* mask = point.lanes().mask;
  return mask ? ir_.CreateSelect(mask, x, llvm::Constant::getNullValue(x->getType())) : x;
}

std::vector<const Instr*> DotOperands::Streams(const Point& point, int axis) const {
  std::vector<const Instr*> loads;
  for (int32_t id : work_) {
    const Instr& load = section_.body[id];
    if (load.kind == Instr::Kind::kLoad && !load.index.Contains(VarKind::kValue) &&
        (load.index.axes() >> axis & 1) && point.Stride(load.index) == Expr(1)) {
      loads.push_back(&load);
    }
  }
  return loads;
}

Value* DotOperands::Address(const Point& point, const Instr& load, Value* further) const {
  return ir_.CreateGEP(ir_.MemoryType(load.dtype), frame_.Buffer(load.ref),
                       ir_.CreateAdd(point.EvaluateFirst(load.index), further));
}

}  // namespace crossfuse::cpu
