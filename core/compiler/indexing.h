// Index arithmetic for reshapes and buffers.
#pragma once

#include <vector>

#include "crossfuse/graph.h"

namespace crossfuse {

using Index = std::vector<Expr>;

Expr Dot(const Index& index, const std::vector<Expr>& strides);

// The index, in shape `to`, of the element that has the same row-major position as `index` has in
// shape `from`.
Index Reindex(const Index& index, const Shape& from, const Shape& to);

}  // namespace crossfuse
