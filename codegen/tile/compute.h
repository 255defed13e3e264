// Instructions and stages on tiles: by the vector unit where the dialect has a function for them,
// and else by the scalar unit. With a tile x and a launch's scalar k, x * k and then sin become:
//
//   xf_vs_mul_f32(0, in, k, count);
//   xf_vector_to_scalar();
//   for (j0...) xf_set<u32>(out, j0, bits of xf_sin_f32(xf_get<u32>(0, j0) as an f32));
#pragma once

#include <cstdint>

#include "tile/builder.h"

namespace crossfuse::tile {

// Any instruction but a load or a result. Its inputs are known.
Tile Compute(TileBuilder& b, int32_t id, Region region);

// A whole tile of the stage's identity.
Tile NewAccumulator(TileBuilder& b, const Stage& stage, const Layout& layout);
// Combines the valid elements of `x`, which has the accumulator's layout, into it.
void Accumulate(TileBuilder& b, const Stage& stage, const Tile& accumulator, const Tile& x);
// Combines all of `from` into `to`, and resets it.
void Drain(TileBuilder& b, const Stage& stage, const Tile& to, const Tile& from);
// Reduces a tile along all but the `kept` axes, pairwise, and destroys it.
Tile Fold(TileBuilder& b, const Stage& stage, const Tile& tile, uint64_t kept);
// The running values of a tile, from and to a carry for each row.
Tile Scan(TileBuilder& b, const Stage& stage, const Tile& x, const Tile& carry);

}  // namespace crossfuse::tile
