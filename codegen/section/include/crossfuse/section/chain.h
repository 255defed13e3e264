// Reads a section as a chain: dots that give scores, any ops and row stages on those, and dots that
// sum over the inner axes. Attention is one, however it is written, and so are its gradients.
//
//   parallel i0, i1, i2, inner i3, local i4, i5                        batch = (i0)
//   s = dot of q[i0, i1, i2, i4] and k[i0, i3, i4] over i4       =>    queries = (i1, i2)
//   o = softmax_dot of s and v[i0, i3, i5] over i3                     keys = (i3), features = (i5)
//
// The names follow the forward pass. In the gradient of the keys, queries and keys change places.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

struct Chain {
  struct Dot {
    int stage = 0;
    int32_t of_queries = 0;  // The operand that varies along the queries: q, or the weights.
    int32_t of_keys = 0;
  };

  std::vector<int> batch, queries, keys, features;
  std::vector<Dot> scores, sums;
  DType dtype = DType::kF32;  // Of every dot's result.
  bool softmax = false;       // The only sum is a softmax_dot, and there are no row stages.
  bool whole_rows = false;    // A block of queries must meet all of its keys at once.
  bool stores_elements = false;
};

// Whether a dot runs over the inner axes.
bool IsChain(const Section& section);

// Unimplemented for the chains that have no schedule.
absl::StatusOr<Chain> ReadChain(const Kernel& kernel, const Section& section);

}  // namespace crossfuse
