// What `explain` works out about a graph, beyond its plan.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/internal/planning.h"

namespace crossfuse::cli {

// The bytes that any plan must move: once for each element that it needs of an input or of a call's
// result, and once for each that it gives out. A gather counts as reading no element twice.
absl::StatusOr<int64_t> LeastBytes(const Graph& graph, const conformance::CaseArguments& arguments);

// An SVG picture of the graph, from top to bottom, with a colour for each launch.
std::string DrawGraph(const Graph& graph, const std::vector<PlannedLaunch>& launches);

}  // namespace crossfuse::cli
