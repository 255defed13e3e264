// Runs a kernel's matrix products: the loops around their generated microkernels and pieces.
#pragma once

#include <vector>

#include "runtime/run.h"
#include "runtime/streams.h"

namespace crossfuse::cpu {

struct PreparedContractions {
  int64_t place = 0, pieces_at = 0;  // In the record.
  Needs needs;
  int64_t workspace_bytes = 0;
  // For each contraction, where each of its temporaries lies in the workspace. An epilogue that is
  // not fused finds the sums there.
  std::vector<std::vector<int64_t>> temporaries;
};

PreparedContractions PrepareContractions(const LaunchTable& table,
                                         absl::Span<const int64_t> symbols,
                                         std::vector<int64_t>& record);

// Computes all sums, and runs the epilogues that are fused.
void RunContractions(Run& run, int64_t place);
// What the run's member would read first in that.
Streams FirstProductStreams(Run& run, int64_t place);

}  // namespace crossfuse::cpu
