#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

// Gives a plugin the simplest grid for the section's accesses. It splits an axis where that removes
// a division, orders axes by stride, and merges neighbours that every access walks as one.
// `hints` are the symbols' likely values.
//
//   i0 < 24: load b0[(i0 // 6)*8 + i0 % 6]   =>   i0 < 4, i1 < 6: load b0[i0*8 + i1]
//   i0 < 4, i1 < 6: load b0[i0*6 + i1]       =>   i0 < 24: load b0[i0]
void ArrangeAxes(Section& section, absl::Span<const int64_t> hints);

}  // namespace crossfuse
