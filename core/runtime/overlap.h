// Whether tensors share memory.
#pragma once

#include "crossfuse/tensor.h"

namespace crossfuse {

// Exact for interleaved views too, such as two columns of one matrix. Only where the strides are
// so tangled that the search would take long is the answer "yes" without proof.
bool MayOverlap(const Tensor& a, const Tensor& b);

// Whether two of its own elements may share an address.
bool MayOverlapItself(const Tensor& tensor);

}  // namespace crossfuse
