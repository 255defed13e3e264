#include "emit/facts.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "crossfuse/section/softmax.h"
#include "schedule/schedule.h"

namespace crossfuse::cpu {
namespace {

// Whether a NaN result is an operand's, perhaps quieted, or the processor's default.
bool KeepsPayloads(const Target& target, const Instr& instr) {
  const OpClass op_class = Info(instr.op).op_class;
  if (op_class == OpClass::kMathFunction) return HasInlineMath(target, instr.op, instr.dtype);
  return instr.op != Op::kBitcast && instr.op != Op::kRem;
}

bool HasShortNans(const Section& section, const Target& target, const Instr& instr,
                  const std::vector<Facts>& facts) {
  const auto all = [&](const std::vector<int32_t>& operands) {
    return std::all_of(operands.begin(), operands.end(),
                       [&](int32_t i) { return facts[i].short_nans; });
  };
  if (!IsFloat(instr.dtype) || instr.dtype == DType::kBF16) return true;
  switch (instr.kind) {
    case Instr::Kind::kConstant: return !std::isnan(instr.literal.AsDouble());
    case Instr::Kind::kOp: return KeepsPayloads(target, instr) && all(instr.operands);
    case Instr::Kind::kResult: return all(section.stages[instr.ref].operands);
    default: return false;
  }
}

bool FitsBf16(const Instr& instr, const std::vector<Facts>& facts) {
  if (instr.dtype == DType::kBF16 || instr.dtype == DType::kBool) return true;
  if (instr.dtype != DType::kF32) return false;
  if (instr.kind == Instr::Kind::kConstant) return (instr.literal.bits & 0xffff) == 0;
  constexpr Op kExact[] = {Op::kCast, Op::kSelect, Op::kNeg, Op::kAbs, Op::kMin, Op::kMax};
  return instr.kind == Instr::Kind::kOp && std::ranges::count(kExact, instr.op) > 0 &&
         std::ranges::all_of(instr.operands, [&](int32_t i) { return facts[i].fits_bf16; });
}

std::optional<int> WholeLimit(const Instr& instr, const std::vector<Facts>& facts) {
  constexpr int kLargest = 1 << 14;  // No wider type rounds or wraps a number of this size.
  if (ByteSize(instr.dtype) == 1) return instr.dtype == DType::kI8 ? 128 : 255;
  double limit = 0;
  if (instr.kind == Instr::Kind::kConstant) {
    limit = std::abs(instr.literal.AsDouble());
  } else if (instr.kind == Instr::Kind::kOp &&
             (instr.op == Op::kCast || instr.op == Op::kAdd || instr.op == Op::kSub)) {
    for (int32_t operand : instr.operands)
      limit += facts[operand].whole_limit.value_or(kLargest + 1);
  } else {
    return std::nullopt;
  }
  const int exact = instr.dtype == DType::kBF16  ? 256
                    : instr.dtype == DType::kF16 ? 2048
                                                 : kLargest;
  if (limit <= exact && limit == std::floor(limit)) return static_cast<int>(limit);
  return std::nullopt;
}

bool FitsI32(const Instr& instr) {
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  return instr.kind == Instr::Kind::kIndex && instr.dtype == DType::kI64 &&
         instr.index.min() > -kLimit && instr.index.max() < kLimit;
}

}  // namespace

bool HasInlineMath(const Target& target, Op op, DType dtype) {
  return dtype == DType::kF32 && target.has_fma() &&
         (op == Op::kExp || op == Op::kExpm1 || op == Op::kLog || op == Op::kLog1p ||
          op == Op::kErf || op == Op::kTanh);
}

std::vector<Facts> FindFacts(const Section& section, const Target& target) {
  std::vector<Facts> facts;
  for (const Instr& instr : section.body) {
    const std::optional<int> whole_limit = WholeLimit(instr, facts);
    facts.push_back({HasShortNans(section, target, instr, facts),
                     instr.tag == kNotPositive || SubtractedMaximum(section, instr),
                     FitsBf16(instr, facts) || (whole_limit && *whole_limit <= 256), FitsI32(instr),
                     whole_limit});
  }
  return facts;
}

}  // namespace crossfuse::cpu
