// Writes a moments stage as plain sums, for a device whose emitter has no accumulator for it:
//
//   mean, m2 = moments of x     becomes     d = x - origin
//                                           s = sum of d, q = sum of d*d
//                                           mean = origin + s/n, m2 = max(q - s*(s/n), 0)
//
// An origin near the values removes the cancellation in q - s*s/n, and equal values give exactly
// their value and 0. Unlike Welford's update it needs no division for each element, and the partial
// results of a split row are simply added.
#pragma once

#include <optional>

#include "crossfuse/internal/section_rewriter.h"

namespace crossfuse {

// Gives the stage's two results. The sums are of type `sum_type`. `origin` is a value that is the
// same for the whole row, such as its first; without one, an extra sweep finds the row's mean.
SectionRewriter::Results ExpandMoments(SectionBuilder& builder, int32_t x, DType sum_type,
                                       std::optional<int32_t> origin = std::nullopt);

}  // namespace crossfuse
