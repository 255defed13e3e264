// Cases for the composites of crossfuse/ops.h whose graphs are too long to write as text.
#pragma once

#include <vector>

#include "crossfuse/conformance/case.h"

namespace crossfuse::conformance {

std::vector<Case> CompositeCases(Tier tier);

}  // namespace crossfuse::conformance
