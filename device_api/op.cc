#include "crossfuse/device_api/op.h"

namespace crossfuse {
namespace {

constexpr OpInfo kOps[] = {
#define XF_DESCRIBE(op, number, name, arity, types, ulp, cost) \
  {Op::op, name, arity, TypeClass::types, ulp, cost},
    XF_OPS(XF_DESCRIBE)
#undef XF_DESCRIBE
};

constexpr bool NumberedInOrder() {
  int next = 1;
  for (const OpInfo& info : kOps) {
    if (static_cast<int>(info.op) != next++) return false;
  }
  return true;
}
static_assert(NumberedInOrder());

bool Accepts(TypeClass types, DType dtype) {
  switch (types) {
    case TypeClass::kAny: return true;
    case TypeClass::kNumber: return dtype != DType::kBool;
    case TypeClass::kFloat: return IsFloat(dtype);
    case TypeClass::kInteger: return IsInteger(dtype);
    case TypeClass::kBits: return !IsFloat(dtype);
  }
  return false;
}

}  // namespace

absl::Span<const OpInfo> AllOps() { return kOps; }

const OpInfo& Info(Op op) { return kOps[static_cast<int>(op) - 1]; }

std::optional<Op> ParseOp(absl::string_view name) {
  for (const OpInfo& info : kOps) {
    if (info.name == name) return info.op;
  }
  return std::nullopt;
}

std::optional<DType> ResultType(Op op, absl::Span<const DType> operands, DType target) {
  if (operands.size() != Info(op).arity) return std::nullopt;
  if (op == Op::kSelect) {
    if (operands[0] != DType::kBool) return std::nullopt;
    operands.remove_prefix(1);
  }
  const DType dtype = operands[0];
  for (DType other : operands) {
    if (other != dtype || !Accepts(Info(op).types, other)) return std::nullopt;
  }
  switch (op) {
    case Op::kCast: return target;
    case Op::kBitcast:
      if (target == DType::kBool || BitWidth(target) != BitWidth(dtype)) return std::nullopt;
      return target;
    case Op::kEq:
    case Op::kNe:
    case Op::kLt:
    case Op::kLe: return DType::kBool;
    case Op::kPhilox: return dtype == DType::kI64 ? std::optional(DType::kI32) : std::nullopt;
    default: return dtype;
  }
}

bool CanFault(Op op, DType dtype) { return (op == Op::kDiv || op == Op::kRem) && IsInteger(dtype); }

absl::string_view Name(Combiner combiner) {
  switch (combiner) {
    case Combiner::kSum: return "sum";
    case Combiner::kProd: return "prod";
    case Combiner::kMin: return "min";
    case Combiner::kMax: return "max";
    case Combiner::kArgMin: return "argmin";
    case Combiner::kArgMax: return "argmax";
    case Combiner::kMoments: return "moments";
  }
  return "?";
}

Literal Identity(Combiner combiner, DType dtype) {
  switch (combiner) {
    case Combiner::kProd: return Literal::FromInt(dtype, 1);
    case Combiner::kMin:
    case Combiner::kArgMin: return Literal::Highest(dtype);
    case Combiner::kMax:
    case Combiner::kArgMax: return Literal::Lowest(dtype);
    default: return Literal::FromInt(dtype, 0);
  }
}

}  // namespace crossfuse
