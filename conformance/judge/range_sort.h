// Which results of a sort all correct devices agree on.
#pragma once

#include <vector>

#include "absl/types/span.h"
#include "judge/range.h"

namespace crossfuse::conformance {

// For each element of a row, whether its rank is the same wherever in their ranges the keys lie.
// That is so unless its range meets another's, and one of the two is more than a single value.
std::vector<bool> HaveCertainRanks(const Order& order, absl::Span<const Range> keys);

}  // namespace crossfuse::conformance
