// The picture that `explain --svg` draws.
#pragma once

#include <string>
#include <vector>

#include "crossfuse/internal/planning.h"

namespace crossfuse::cli {

// An SVG picture of the graph, from top to bottom, with a colour for each launch.
std::string DrawGraph(const Graph& graph, const std::vector<PlannedLaunch>& launches);

}  // namespace crossfuse::cli
