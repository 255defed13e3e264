// In a section with dots, each operand and each result is computed in vectors of its own.
#pragma once

#include <vector>

#include "simt/kinds/kinds.h"
#include "simt/schedule/facts.h"

namespace crossfuse::simt {

using Axes = std::vector<int>;  // They count as one, with the last the fastest.

inline int Last(const Axes& axes) { return axes.empty() ? -1 : axes.back(); }
inline uint64_t MaskOf(const Axes& axes) {
  uint64_t mask = 0;
  for (int axis : axes) mask |= AxisBit(axis);
  return mask;
}

// These values and stores are computed `lanes` positions at a time along `axis`.
struct VectorUse {
  std::vector<int32_t> values;
  std::vector<int> stores;
  int axis = -1;
  int lanes = 1;

  // Those that it makes and that move along its vectors.
  std::vector<int> Accesses(const SectionFacts& facts) const;
};

// Whether the layout's widths are ones that these vectors can have.
bool FitsUses(const Layout& layout, const SectionFacts& facts, absl::Span<const VectorUse> uses);

// The 16-bit float that an f32 is widened from, or else the value itself.
int32_t BeforeWidening(const Section& section, int32_t value);

}  // namespace crossfuse::simt
