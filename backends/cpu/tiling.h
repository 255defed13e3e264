// Divides a section's grids into boxes for the sizes of one launch. The thread count plays no part,
// so it cannot change a result.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "plan.h"

namespace crossfuse::cpu {

struct Grid {
  std::vector<int64_t> tile;  // A box's size along each axis; the extent along those it ignores.
  int64_t boxes = 0;
  double work = 0;      // Roughly, in instructions for one lane.
  bool serial = false;  // Boxes could write the same element, so one thread takes them in order.
};

struct Tiling {
  std::vector<int64_t> extents;
  std::vector<Grid> grids;  // One for each phase.
  int64_t parts = 1, blocks = 1;
  std::vector<int64_t> array_offsets;
  int64_t scratch_bytes = 0;
};

// Places the section's arrays at `workspace_bytes`, and advances it.
Tiling Tile(const Plan& plan, absl::Span<const int64_t> symbols, int64_t& workspace_bytes);

}  // namespace crossfuse::cpu
