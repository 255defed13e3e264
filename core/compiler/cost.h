// What running a section costs, in a form that holds for any device that is bound by memory.
#pragma once

#include "compiler/lower.h"

namespace crossfuse {

struct Cost {
  double bytes_read = 0;        // Each element counts once.
  double bytes_read_again = 0;  // By later passes over rows too long to stay on chip.
  double bytes_written = 0;
  double work = 0;  // In the units of OpInfo::cost.

  double bytes() const { return bytes_read + bytes_written; }
  // With the launch itself, as the bytes that could be moved in the same time.
  double total() const;
};

Cost EstimateCost(const Dag& dag, const Lowered& lowered, absl::Span<const int64_t> symbols);

}  // namespace crossfuse
