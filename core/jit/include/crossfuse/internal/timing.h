// How long each launch of a program takes.
#pragma once

#include <vector>

#include "crossfuse/internal/planning.h"

namespace crossfuse {

struct TimedLaunch {
  LaunchInfo info;
  Kernel kernel;
  std::vector<int64_t> symbols;
  std::vector<Value> nodes;  // The graph's nodes that it computes, in part or whole.
  double seconds = 0;
};

// Runs the graph once, with a generated kernel for every product, and on the way times each launch
// as autotuning would: on the run's own operands, with weights as cold as the whole run leaves
// them.
absl::StatusOr<std::vector<TimedLaunch>> TimeLaunches(const Graph& graph,
                                                      const Arguments& arguments,
                                                      const Numerics& numerics, Device& device,
                                                      Host& host);

}  // namespace crossfuse
