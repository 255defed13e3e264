// Random cases, and the shrinking of those that fail.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "crossfuse/conformance/case.h"

namespace crossfuse::conformance {

struct FuzzOptions {
  int max_steps = 12;  // A step adds one op, and the nodes that make its operands.
  int64_t max_elements = 300000;
  // The percentage of graphs that are built around contractions. The others have none, and are the
  // same whatever this is.
  int contractions = 15;
  int attention = 30;     // The percentage of those that start with attention or its gradients.
  int convolutions = 30;  // The percentage of the rest that start with convolutions and pooling.
  int sorts = 0;          // The percentage of graphs without contractions that sort.
};

// The same seed and options give the same case. It is valid, and meets no fault.
Case RandomCase(uint64_t seed, const FuzzOptions& options = {});

// The simplest case found that still `fails`, as `c` must. Candidates need not be valid, and for
// one that is not, `fails` must return false.
Case Shrink(Case c, absl::FunctionRef<bool(const Case&)> fails);

}  // namespace crossfuse::conformance
