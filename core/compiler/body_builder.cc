#include "compiler/body_builder.h"

#include <algorithm>
#include <cmath>

#include "crossfuse/device_api/analysis.h"

namespace crossfuse {

using Kind = Instr::Kind;

int32_t BodyBuilder::Add(Instr instr) {
  const auto [it, fresh] =
      numbers_.try_emplace(Key(instr.kind, instr.dtype, instr.op, instr.operands, instr.ref,
                               instr.result, instr.literal.bits, instr.index, instr.guard),
                           static_cast<int32_t>(section_.body.size()));
  if (!fresh) return it->second;
  uint64_t axes = instr.index.axes();
  for (const Expr& condition : instr.guard) axes |= condition.axes();
  ForEachInput(instr, [&](int32_t input) { axes |= axes_[input]; });
  if (instr.kind == Kind::kResult) {
    const Stage::Kind over = section_.stages[instr.ref].kind;
    axes = (over == Stage::Kind::kColumn ? 0 : section_.parallel_axes()) |
           (over == Stage::Kind::kRow ? 0 : section_.inner_axes());
  }
  axes_.push_back(axes);
  section_.body.push_back(std::move(instr));
  return it->second;
}

int32_t BodyBuilder::Constant(Literal literal) {
  return Add({.kind = Kind::kConstant, .dtype = literal.dtype, .literal = literal});
}

int32_t BodyBuilder::Test(const Guard& guard) {
  return Add({.kind = Kind::kTest, .dtype = DType::kBool, .guard = guard});
}

std::optional<Literal> BodyBuilder::LiteralOf(int32_t x) const {
  const Instr& instr = section_.body[x];
  return instr.kind == Kind::kConstant ? std::optional(instr.literal) : std::nullopt;
}

// Whether rounding the f32 value to `narrow` is known to change nothing.
bool BodyBuilder::IsExactIn(int32_t x, DType narrow) const {
  if (const auto literal = LiteralOf(x))
    return literal->CastTo(narrow).CastTo(literal->dtype) == *literal;
  const Instr& instr = section_.body[x];
  if (instr.kind != Kind::kOp) return false;
  if (instr.op == Op::kCast) return TypeOf(instr.operands[0]) == narrow;
  const bool picks = (instr.op >= Op::kMin && instr.op <= Op::kAbs) ||
                     (instr.op >= Op::kFloor && instr.op <= Op::kCopysign);
  // Operands are looked at one level deep, which keeps a long chain linear.
  return picks && std::ranges::all_of(instr.operands, [&](int32_t operand) {
           const Instr& inner = section_.body[operand];
           return (inner.kind != Kind::kOp || inner.op == Op::kCast) && IsExactIn(operand, narrow);
         });
}

int32_t BodyBuilder::Cast(int32_t x, DType dtype) {
  const DType from = TypeOf(x);
  if (from == dtype) return x;
  if (const auto literal = LiteralOf(x)) return Constant(literal->CastTo(dtype));
  const bool narrow = ComputeType(from) != from || ComputeType(dtype) != dtype;
  if (narrow && from != DType::kF32 && dtype != DType::kF32)
    return Cast(Cast(x, DType::kF32), dtype);
  // A cast undoes another only if the first lost nothing.
  if (const Instr& inner = section_.body[x];
      narrow && inner.kind == Kind::kOp && inner.op == Op::kCast) {
    const int32_t original = inner.operands[0];
    if (TypeOf(original) == dtype && (from == DType::kF32 || IsExactIn(original, from))) {
      return original;
    }
  }
  return Add({.kind = Kind::kOp, .dtype = dtype, .op = Op::kCast, .operands = {x}});
}

// Only rewrites that hold for NaN, infinities and signed zeros.
std::optional<int32_t> BodyBuilder::Fold(Op op, const std::vector<int32_t>& operands, DType dtype) {
  if (op == Op::kSelect) {
    if (const auto condition = LiteralOf(operands[0])) return operands[condition->bits ? 1 : 2];
    return std::nullopt;
  }
  const std::optional<Literal> right = operands.size() == 2 ? LiteralOf(operands[1]) : std::nullopt;
  if (!right || (op != Op::kMul && op != Op::kDiv)) return std::nullopt;
  if (*right == Literal::FromInt(dtype, 1)) return operands[0];
  int exponent = 0;
  if (op == Op::kDiv && IsFloat(dtype) &&
      std::abs(std::frexp(right->AsDouble(), &exponent)) == 0.5 && std::abs(exponent) < 100) {
    const int32_t reciprocal = Constant(Literal::FromDouble(dtype, 1 / right->AsDouble()));
    return Apply(Op::kMul, {operands[0], reciprocal}, dtype);
  }
  return std::nullopt;
}

int32_t BodyBuilder::Apply(Op op, std::vector<int32_t> operands, DType dtype, const Guard& guard) {
  if (op == Op::kCast) return Cast(operands[0], dtype);
  const bool moves = op == Op::kSelect || op == Op::kBitcast;
  const DType computed = moves ? dtype : ComputeType(dtype);
  if (!moves)
    std::ranges::transform(operands, operands.begin(), [&](int32_t x) { return Widen(x); });
  if (const std::optional<int32_t> folded = Fold(op, operands, computed))
    return Cast(*folded, dtype);
  Instr instr{.kind = Kind::kOp, .dtype = computed, .op = op, .operands = std::move(operands)};
  if (CanFault(op, dtype) && LiteralOf(instr.operands[1]).value_or(Literal{}).bits == 0) {
    instr.guard = guard;
  }
  return Cast(Add(std::move(instr)), dtype);
}

int32_t BodyBuilder::Result(const Stage& stage, int32_t result) {
  std::vector<Stage>& stages = section_.stages;
  const int32_t number = std::ranges::find_if(stages,
                                              [&](const Stage& other) {
                                                return other.kind == stage.kind &&
                                                       other.combiner == stage.combiner &&
                                                       other.operands == stage.operands;
                                              }) -
                         stages.begin();
  if (number == std::ssize(stages)) stages.push_back(stage);
  return Add({.kind = Kind::kResult,
              .dtype = TypeOf(result == 0 ? stage.operands.front() : stage.operands.back()),
              .ref = number,
              .result = result});
}

uint64_t BodyBuilder::AxesOf(const Expr& e) const {
  uint64_t axes = e.axes();
  ForEachInput(Instr{.index = e}, [&](int32_t input) { axes |= axes_[input]; });
  return axes;
}

bool BodyBuilder::DependsOn(int32_t user, int32_t x) const {
  const std::vector<int32_t> needed = Slice(section_, {user}, [&](int32_t id) { return id < x; });
  return !needed.empty() && needed.front() == x;
}

}  // namespace crossfuse
