// Recognizes the parts of a softmax, which reaches a plugin as plain stages and ops.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

// If the instruction is x - max(x), the stage that finds that maximum. Such a value is never above
// zero, so its exponential cannot overflow.
std::optional<int> SubtractedMaximum(const Section& section, const Instr& instr);

// Saves a sweep, where rows are too long to keep on chip, by merging two row stages into one:
//
//   m = max of x                   becomes     m, s = online softmax of x
//   s = sum of exp(x - m)
//
// The merged stage rescales its sum whenever its maximum grows. The kernel format has no combiner
// for that, so it stays a max stage, whose result 1 is the sum, and the caller learns from the
// returned numbers which stages those are. Instructions keep their numbers.
std::vector<int> MergeOnlineSoftmax(Section& section);

}  // namespace crossfuse
