// Lists of consecutive dims.
#pragma once

#include <numeric>

#include "crossfuse/graph.h"

namespace crossfuse {

inline Dims DimRange(size_t first, size_t count) {
  Dims dims(count);
  std::iota(dims.begin(), dims.end(), static_cast<int>(first));
  return dims;
}

inline Dims FirstDims(size_t count) { return DimRange(0, count); }

}  // namespace crossfuse
