// The loops of a product on the matrix cores, and the choice of their tiles. Each buffer has two
// sides where they fit, so that every unit of a core works while the next one does:
//
//   for each of this core's tiles of the sums:
//     for each stage of the terms:     copy a and b from memory to the staging buffer
//       for each step of the stage:    feed them to the unit as fractals, and multiply
//     store the sums
#pragma once

#include "absl/types/span.h"
#include "tile/loops.h"

namespace crossfuse::tile {

// The largest tile that the buffers hold, and then smaller ones, or parts of the sum, while that
// puts more cores to work.
MatrixTiling ChooseMatrixTiling(const MatrixNest& nest, const Context& context,
                                absl::Span<const int64_t> symbols);
bool IsValidMatrixTiling(const MatrixNest& nest, const Context& context);

// How many partial sums there are for each result. They lie one after another, and none is empty.
Expr CountParts(const MatrixNest& nest);

LoopCode EmitMatrixLoops(const MatrixNest& nest, const Context& context);

}  // namespace crossfuse::tile
