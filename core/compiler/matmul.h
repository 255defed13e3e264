// What becomes of a matmul: a call into the device's library, or else a sum of products.
#pragma once

#include "compiler/dag.h"

namespace crossfuse {

// The `ref` of a kCall that stands for the library's matmul. Its operands are aliases of the shapes
// [batch, m, k] and [batch, k, n], whose strides suit xf_matrix, and its one result is row-major.
inline constexpr int32_t kLibraryMatmul = -1;

// Leaves no kMatmul. Those that fuse well, being small or having one row or column, never go to the
// library.
Dag LowerMatmuls(const Dag& dag, bool use_library);

}  // namespace crossfuse
