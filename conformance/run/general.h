// Runs a case as a saved model runs at sizes that it was not compiled for.
#pragma once

#include <memory>
#include <vector>

#include "crossfuse/conformance/case.h"
#include "crossfuse/program.h"

namespace crossfuse::conformance {

// Programs that have only general variants. One has those of the smallest sample sizes, one those
// of the largest, and one has only the plan that assumes nothing of the sizes, if there is such.
absl::StatusOr<std::vector<std::unique_ptr<Program>>> GeneralPrograms(const Case& c,
                                                                      Device& device);

}  // namespace crossfuse::conformance
