// Which of a graph's values are computed in full.
#pragma once

#include <vector>

#include "crossfuse/graph.h"

namespace crossfuse {

// For each node, whether every run computes all of its elements, and so meets any fault in them.
// Fusion computes only what is read: of slice(gather(x, i)), only the indices within the slice are
// checked. A front end that promises to check them all must give the others a reader.
std::vector<bool> FindFullyComputed(const Graph& graph);

}  // namespace crossfuse
