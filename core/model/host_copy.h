// Changes the layout of a tensor in host memory, with no kernel.
#pragma once

#include "absl/status/statusor.h"
#include "crossfuse/tensor.h"

namespace crossfuse {

// The two have one type and the same sizes.
void CopyElements(const Tensor& from, const Tensor& to);
absl::StatusOr<Tensor> RowMajorCopy(const Tensor& x);

}  // namespace crossfuse
