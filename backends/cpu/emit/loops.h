// Loops over a task's tile.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "emit/point.h"

namespace crossfuse::cpu {

using Body = absl::FunctionRef<void(Point&)>;

// One scalar loop for each axis, outermost first. Each of the `hoisted` instructions is computed
// as far out as it can be.
void ScalarLoops(const Point& outer, absl::Span<const int> axes, absl::Span<const int32_t> hoisted,
                 Body body);

// Full steps along the axis, then narrower ones for the rest; so `body` may be emitted twice.
void VectorLoop(const Point& outer, int axis, Body body);

// Scalar loops over all of the axes but the last, around a vector loop over that.
void VectorLoops(const Point& outer, absl::Span<const int> axes, absl::Span<const int32_t> hoisted,
                 Body body);

// Full steps that run on into the padding, for bodies that touch only arrays.
void PaddedLoop(const Point& outer, int axis, Body body);

// Copies between two packed arrays whose last axes differ.
void Transpose(const Point& outer, int from, int to);

// Covers the tile with squares, as wide as a register, that are transposed in registers. `packed`
// is computed along the pack order's last axis, and `body` sees it along the vector axis. The last
// square along an axis may overlap the one before, so the tile must hold a whole one.
Value* HoldsSquares(const Point& outer);
void SquareLoops(const Point& outer, int32_t packed, absl::Span<const int32_t> hoisted, Body body);

}  // namespace crossfuse::cpu
