// Instructions and stages on values in the scratchpad: by the vector unit where the dialect has a
// function for them, and else by the scalar unit.
#pragma once

#include <cstdint>

#include "tile/frame.h"

namespace crossfuse::tile {

// Any instruction but a load or a result. Its inputs are known.
Value Compute(Frame& frame, int32_t id, Frame::Region region);

// A whole tile of the stage's identity.
Value NewAccumulator(Frame& frame, const Stage& stage, const Shape& shape);
// Combines the valid elements of `x`, which has the accumulator's shape, into it.
void Accumulate(Frame& frame, const Stage& stage, const Value& accumulator, const Value& x);
// Combines all of `from` into `to`, and resets it.
void Drain(Frame& frame, const Stage& stage, const Value& to, const Value& from);
// Reduces a tile along the stage's axes, pairwise, and destroys it.
Value Fold(Frame& frame, const Stage& stage, const Value& tile);
// The running values of a tile, from and to a carry for each row.
Value Scan(Frame& frame, const Stage& stage, const Value& x, const Value& carry);

}  // namespace crossfuse::tile
