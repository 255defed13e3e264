// Finds the terms of attention that a mask removes, so that a scheduler can skip whole blocks of
// them without changing any result, NaNs included:
//
//   v2 = result 0 of stage 0 (dot of q, k)
//   v4 = select v3, v2, -inf                      where v3 is false, the term is masked
//   v6 = result 0 of stage 1 (softmax_dot of v4, v5)
//
// A mask may also be added, and may lie behind a softmax that is written out, or its gradient.
#pragma once

#include <optional>
#include <vector>

#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

// A number below this magnitude is moderate: scores made of such numbers cannot overflow.
inline constexpr double kModerate = 0x1p28;

struct Mask {
  // A bool that needs no stage. Where it is false, no stage over the inner axes gains anything, as
  // long as each row keeps at least one term and the values of `moderate` are all moderate.
  int32_t live = -1;
  std::vector<int32_t> moderate;
};

// Appends the instructions of `live` to the section. Its only stages are dots and row stages.
std::optional<Mask> FindMask(Section& section);

}  // namespace crossfuse
