#include "crossfuse/section/softmax.h"

#include <algorithm>

namespace crossfuse {
namespace {

bool IsOp(const Instr& instr, Op op) { return instr.kind == Instr::Kind::kOp && instr.op == op; }

// The row stage that gives m, if `sum` adds up exp(x - m) over each row.
std::optional<int> MaximumUnder(const Section& section, const Stage& sum) {
  const Instr& term = section.body[sum.operands[0]];
  if (sum.kind != Stage::Kind::kRow || sum.combiner != Combiner::kSum || !IsOp(term, Op::kExp)) {
    return std::nullopt;
  }
  const std::optional<int> maximum = SubtractedMaximum(section, section.body[term.operands[0]]);
  return maximum && section.stages[*maximum].kind == Stage::Kind::kRow ? maximum : std::nullopt;
}

}  // namespace

std::optional<int> SubtractedMaximum(const Section& section, const Instr& instr) {
  if (!IsOp(instr, Op::kSub) || !IsFloat(instr.dtype)) return std::nullopt;
  const Instr& peak = section.body[instr.operands[1]];
  if (peak.kind != Instr::Kind::kResult || peak.result != 0) return std::nullopt;
  const Stage& stage = section.stages[peak.ref];
  const bool matches = stage.combiner == Combiner::kMax && stage.operands[0] == instr.operands[0];
  return matches ? std::optional(peak.ref) : std::nullopt;
}

std::vector<int> MergeOnlineSoftmax(Section& section) {
  std::vector<int> merged;
  for (int sum = static_cast<int>(section.stages.size()) - 1; sum >= 0; --sum) {
    const std::optional<int> maximum = MaximumUnder(section, section.stages[sum]);
    if (!maximum || std::ranges::count(merged, *maximum) > 0) continue;
    merged.push_back(*maximum);
    section.stages.erase(section.stages.begin() + sum);
    for (int& stage : merged) stage -= stage > sum;
    for (Instr& instr : section.body) {
      if (instr.kind != Instr::Kind::kResult) continue;
      if (instr.ref == sum) {
        instr.ref = *maximum;
        instr.result = 1;
      }
      instr.ref -= instr.ref > sum;
    }
  }
  return merged;
}

}  // namespace crossfuse
