// Gives a case the inputs that --input names.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/conformance/case.h"

namespace crossfuse::cli {

// Each argument is FILE or NAME=FILE. Without `elements`, only types and layouts are read. Returns
// the inputs and scalars that neither a file nor a directive gives values.
absl::StatusOr<std::vector<std::string>> LoadInputs(const std::vector<std::string>& arguments,
                                                    bool elements, conformance::Case& c);

}  // namespace crossfuse::cli
