// The loop in which a block sums its tile. With three stages, a copied a and a staged b:
//
//   copy a(0);  copy a(1);  b tile 0 = compute(fetch b(0))
//   for each step i:
//     wait for a(i);  barrier
//     copy a(i + 2);  loaded = fetch b(i + 1)
//     sums += a tile (i % 3) * b tile (i % 2)
//     b tile ((i + 1) % 2) = compute(loaded)
//
// The one barrier both publishes a step's tiles and frees those of the step before.
#pragma once

#include "simt/product/tiling.h"

namespace crossfuse::simt {

// Where a block's tile is. All are indices.
struct TilePlace {
  Value batch, first_m, first_n;
  Value part;  // Which of the `split` blocks of that tile it is.
};

// Adds the block's share of these dots, which have one depth, to `sums`, which are by dot. When it
// ends, no thread uses `shared` any more.
void EmitMainLoop(Part& code, const Tiles& schedule, const Product& product, const Tiling& tiling,
                  const TilePlace& place, const Value& shared, absl::Span<const int> dots,
                  absl::Span<const Lanes> sums);

}  // namespace crossfuse::simt
