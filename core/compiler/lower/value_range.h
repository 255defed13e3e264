// The values that an integer or bool instruction can have.
#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

struct ValueRange {
  int64_t min = kNoLowerBound, max = kNoUpperBound;  // Inclusive.

  bool FitsIn(DType dtype) const;
};

// `earlier` has the range of each instruction that this one could read. A float's says nothing.
ValueRange RangeOf(const Instr& instr, const Section& section,
                   absl::Span<const ValueRange> earlier);

}  // namespace crossfuse
