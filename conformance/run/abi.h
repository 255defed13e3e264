// Checks of the promises in xf_plugin.h that no graph's result would show.
#pragma once

#include "absl/status/status.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/device.h"

namespace crossfuse::conformance {

// Runs the check of this name. Those that need a kernel take the graph's first.
absl::Status CheckAbi(absl::string_view name, const Graph& graph, const CaseArguments& arguments,
                      Device& device);

}  // namespace crossfuse::conformance
