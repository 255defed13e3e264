// The reference interpreter: what a graph means, computed in the plainest way.
//
// It stores the result of every node, and shares no index or scalar code with the compiler or the
// plugins, so that one mistake cannot hide in both. All of its tensors are in host memory.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/graph.h"
#include "crossfuse/program.h"
#include "crossfuse/tensor.h"

namespace crossfuse {

// Does what Program::Run does, updates included. A bad index or an integer division by zero in any
// node is an OutOfRange error, and then no input has changed. `host` runs the graph's calls and
// provides the memory of its buffers and outputs.
absl::StatusOr<std::vector<Tensor>> RunReference(const Graph& graph, const Arguments& arguments,
                                                 Host* host = nullptr);

}  // namespace crossfuse
