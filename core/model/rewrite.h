// Copies a graph, with some nodes replaced.
#pragma once

#include <optional>

#include "absl/functional/function_ref.h"
#include "crossfuse/graph.h"

namespace crossfuse {

// `replace` gives what stands for the node in the copy, or nothing to have it copied. An invalid
// Value drops the node. A mistake is left in the copy's status.
Graph RewriteGraph(const Graph& graph,
                   absl::FunctionRef<std::optional<Value>(Graph& copy, int id)> replace);

}  // namespace crossfuse
