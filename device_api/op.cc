#include "crossfuse/device_api/op.h"

namespace crossfuse {
namespace {

constexpr OpInfo kOps[] = {
#define XF_DESCRIBE(op, number, name, arity, types, ulp, cost, op_class) \
  {Op::op, name, arity, TypeClass::types, ulp, cost, OpClass::op_class},
    XF_OPS(XF_DESCRIBE)
#undef XF_DESCRIBE
};

constexpr CombinerInfo kCombiners[] = {
    {Combiner::kSum, "sum", Op::kAdd, false, 1, TypeClass::kNumber},
    {Combiner::kProd, "prod", Op::kMul, false, 1, TypeClass::kNumber},
    {Combiner::kMin, "min", Op::kMin, false, 1, TypeClass::kAny},
    {Combiner::kMax, "max", Op::kMax, false, 1, TypeClass::kAny},
    {Combiner::kArgMin, "argmin", std::nullopt, true, 2, TypeClass::kAny},
    {Combiner::kArgMax, "argmax", std::nullopt, true, 2, TypeClass::kAny},
    {Combiner::kMoments, "moments", std::nullopt, false, 2, TypeClass::kFloat},
};

constexpr bool NumberedFromOne(const auto& table, auto key) {
  int next = 1;
  for (const auto& info : table) {
    if (static_cast<int>(info.*key) != next++) return false;
  }
  return true;
}
static_assert(NumberedFromOne(kOps, &OpInfo::op));
static_assert(NumberedFromOne(kCombiners, &CombinerInfo::combiner));

}  // namespace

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
    case Op::kPhilox: return dtype == DType::kI64 ? std::optional(DType::kI32) : std::nullopt;
    default: return IsComparison(op) ? DType::kBool : dtype;
  }
}

bool CanFault(Op op, DType dtype) { return (op == Op::kDiv || op == Op::kRem) && IsInteger(dtype); }

absl::Span<const CombinerInfo> AllCombiners() { return kCombiners; }

const CombinerInfo& Info(Combiner combiner) { return kCombiners[static_cast<int>(combiner) - 1]; }

absl::string_view Name(Combiner combiner) { return Info(combiner).name; }

Literal Identity(Combiner combiner, DType dtype) {
  switch (combiner) {
    case Combiner::kProd: return Literal::FromInt(dtype, 1);
    case Combiner::kMin:
    case Combiner::kArgMin: return Literal::Highest(dtype);
    case Combiner::kMax:
    case Combiner::kArgMax: return Literal::Lowest(dtype);
    case Combiner::kSum:
    case Combiner::kMoments: break;
  }
  return Literal::FromInt(dtype, 0);
}

}  // namespace crossfuse
