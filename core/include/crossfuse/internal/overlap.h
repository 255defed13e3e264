// Finding tensors that a write to another would change.
#pragma once

#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "crossfuse/tensor.h"

namespace crossfuse {

struct Overlap {
  int written, other;  // Positions among the tensors.
};

// A written tensor that shares memory with another, if there is one.
std::optional<Overlap> FindOverlap(absl::Span<const Tensor> tensors,
                                   const std::vector<bool>& written);

}  // namespace crossfuse
