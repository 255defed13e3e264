#include "compiler/lower/value_range.h"

#include <algorithm>

namespace crossfuse {
namespace {

ValueRange Whole(DType dtype) {
  if (IsFloat(dtype)) return {};
  return {Literal::Lowest(dtype).AsInt(), Literal::Highest(dtype).AsInt()};
}

ValueRange Truth(bool always, bool never) { return {always, !never}; }

ValueRange Compare(Op op, ValueRange a, ValueRange b) {
  if (op == Op::kLt) return Truth(a.max < b.min, a.min >= b.max);
  if (op == Op::kLe) return Truth(a.max <= b.min, a.min > b.max);
  const bool same = a.min == b.max && a.max == b.min, apart = a.max < b.min || b.max < a.min;
  return op == Op::kEq ? Truth(same, apart) : Truth(apart, same);
}

// Before it wraps. The operands fit in 32 bits, so nothing overflows here.
ValueRange Calculate(Op op, ValueRange a, ValueRange b) {
  switch (op) {
    case Op::kAdd: return {a.min + b.min, a.max + b.max};
    case Op::kSub: return {a.min - b.max, a.max - b.min};
    case Op::kMul: {
      const auto [min, max] =
          std::minmax({a.min * b.min, a.min * b.max, a.max * b.min, a.max * b.max});
      return {min, max};
    }
    case Op::kAbs: return {std::max({a.min, -a.max, int64_t{0}}), std::max(-a.min, a.max)};
    case Op::kDiv:
      if (b.min < 1) return {};
      return {std::min(a.min / b.min, a.min / b.max), std::max(a.max / b.min, a.max / b.max)};
    case Op::kRem:
      if (b.min < 1) return {};
      return {std::clamp<int64_t>(a.min, 1 - b.max, 0), std::clamp<int64_t>(a.max, 0, b.max - 1)};
    case Op::kAnd:
      return a.min >= 0 && b.min >= 0 ? ValueRange{0, std::min(a.max, b.max)} : ValueRange{};
    default: return {};
  }
}

ValueRange OfOp(const Instr& instr, const Section& section, absl::Span<const ValueRange> earlier) {
  if (IsFloat(section.body[instr.operands.back()].dtype)) return {};
  const ValueRange a = earlier[instr.operands[instr.op == Op::kSelect]];
  const ValueRange b = earlier[instr.operands.back()];
  switch (instr.op) {
    case Op::kCast: return a;
    case Op::kSelect: return {std::min(a.min, b.min), std::max(a.max, b.max)};
    case Op::kMin: return {std::min(a.min, b.min), std::min(a.max, b.max)};
    case Op::kMax: return {std::max(a.min, b.min), std::max(a.max, b.max)};
    case Op::kEq:
    case Op::kNe:
    case Op::kLt:
    case Op::kLe: return Compare(instr.op, a, b);
    default:
      return a.FitsIn(DType::kI32) && b.FitsIn(DType::kI32) ? Calculate(instr.op, a, b)
                                                            : ValueRange{};
  }
}

}  // namespace

bool ValueRange::FitsIn(DType dtype) const {
  const ValueRange whole = Whole(dtype);
  return min >= whole.min && max <= whole.max;
}

ValueRange RangeOf(const Instr& instr, const Section& section,
                   absl::Span<const ValueRange> earlier) {
  if (IsFloat(instr.dtype)) return {};
  ValueRange range;
  if (instr.kind == Instr::Kind::kConstant) {
    range = {instr.literal.AsInt(), instr.literal.AsInt()};
  } else if (instr.kind == Instr::Kind::kIndex) {
    range = {instr.index.min(), instr.index.max()};
  } else if (instr.kind == Instr::Kind::kOp) {
    range = OfOp(instr, section, earlier);
  } else if (instr.kind == Instr::Kind::kResult &&
             section.stages[instr.ref].kind == Stage::Kind::kSort) {
    range = {0, INT32_MAX};
  } else if (instr.kind == Instr::Kind::kResult && instr.result == 1) {
    range = earlier[section.stages[instr.ref].operands[1]];
  }
  return range.min <= range.max && range.FitsIn(instr.dtype) ? range : Whole(instr.dtype);
}

}  // namespace crossfuse
