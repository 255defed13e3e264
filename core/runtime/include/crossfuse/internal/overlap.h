// Finding tensors that a write to another would change.
#pragma once

#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "crossfuse/tensor.h"

namespace crossfuse {

// Exact for interleaved views too, such as two columns of one matrix. Only where the strides are
// so tangled that the search would take long is the answer "yes" without proof.
bool MayOverlap(const Tensor& a, const Tensor& b);

// Whether two of its own elements may share an address.
bool MayOverlapItself(const Tensor& tensor);

struct Overlap {
  int written, other;  // Positions among the tensors.
};

// A written tensor that shares memory with another, if there is one.
std::optional<Overlap> FindOverlap(absl::Span<const Tensor> tensors,
                                   const std::vector<bool>& written);

}  // namespace crossfuse
