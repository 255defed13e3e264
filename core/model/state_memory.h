// The memory of a model's state.
#pragma once

#include "crossfuse/tensor.h"

namespace crossfuse {

// Replaces each tensor by a copy on `home`, or else on the host. One with no memory stands for
// zeros.
absl::Status CopyState(absl::Span<Tensor* const> state, Device* home);

}  // namespace crossfuse
