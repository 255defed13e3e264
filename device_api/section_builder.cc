#include "crossfuse/internal/section_builder.h"

#include <utility>

#include "crossfuse/device_api/analysis.h"

namespace crossfuse {

using Kind = Instr::Kind;

int32_t SectionBuilder::Add(Instr instr) {
  section_.body.push_back(std::move(instr));
  return static_cast<int32_t>(section_.body.size()) - 1;
}

int32_t SectionBuilder::Constant(Literal literal) {
  return Add({.kind = Kind::kConstant, .dtype = literal.dtype, .literal = literal});
}

int32_t SectionBuilder::ConstantLike(int32_t id, double value) {
  return Constant(Literal::FromDouble(TypeOf(id), value));
}

int32_t SectionBuilder::Index(const Expr& index, DType dtype) {
  return Add({.kind = Kind::kIndex, .dtype = dtype, .index = index});
}

int32_t SectionBuilder::Test(Guard guard) {
  return Add({.kind = Kind::kTest, .dtype = DType::kBool, .guard = std::move(guard)});
}

int32_t SectionBuilder::Load(int buffer, DType dtype, const Expr& index, Guard guard) {
  return Add({.kind = Kind::kLoad,
              .dtype = dtype,
              .ref = buffer,
              .index = index,
              .guard = std::move(guard)});
}

int32_t SectionBuilder::CheckIndex(int32_t position, const Expr& limit, Guard guard) {
  return Add({.kind = Kind::kCheckIndex,
              .dtype = DType::kI64,
              .operands = {position},
              .index = limit,
              .guard = std::move(guard)});
}

int32_t SectionBuilder::Cast(int32_t x, DType dtype) {
  if (TypeOf(x) == dtype) return x;
  return Add({.kind = Kind::kOp, .dtype = dtype, .op = Op::kCast, .operands = {x}});
}

int32_t SectionBuilder::Apply(Op op, std::vector<int32_t> operands) {
  std::vector<DType> types;
  for (int32_t operand : operands) types.push_back(TypeOf(operand));
  const DType dtype = ResultType(op, types, types.back()).value();
  return Add({.kind = Kind::kOp, .dtype = dtype, .op = op, .operands = std::move(operands)});
}

int32_t SectionBuilder::Reduce(Combiner combiner, std::vector<int32_t> operands, Stage::Kind kind) {
  section_.stages.push_back({kind, combiner, std::move(operands)});
  return Result(static_cast<int>(section_.stages.size()) - 1, 0);
}

int32_t SectionBuilder::Dot(int32_t a, int32_t b, uint64_t axes) {
  section_.stages.push_back({.kind = Stage::Kind::kDot, .operands = {a, b}, .axes = axes});
  return Result(static_cast<int>(section_.stages.size()) - 1, 0);
}

int32_t SectionBuilder::Result(int stage, int result) {
  const DType dtype = ResultType(section_, section_.stages[stage], result);
  return Add({.kind = Kind::kResult, .dtype = dtype, .ref = stage, .result = result});
}

}  // namespace crossfuse
