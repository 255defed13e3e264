// The choices that depend on a call's sizes, and what each requires of a section.
#pragma once

#include "absl/types/span.h"
#include "tile/schedule.h"

namespace crossfuse::tile {

// Lanes follow the axis along which most bytes are contiguous. The size is found by emitting the
// code and shrinking the tile until its scratchpad fits, so it is too large only if the smallest
// is. For y = x + bias[c] over 1000 rows of 40 columns, a tile is some lines of rows by 40 lanes.
Tiling ChooseTiling(const LoopNest& nest, const Context& context,
                    absl::Span<const int64_t> symbols);
bool IsValidTiling(const LoopNest& nest, const Context& context);

// How many cores should share each row.
int ChooseParts(const Section& section, const Context& context, absl::Span<const int64_t> symbols);
bool CanSplitRows(const Section& section, const Context& context);

// Whether column stages can run in the same sweep as the rows, which must then stay in the
// scratchpad.
bool CanFuseColumns(const Section& section, const Context& context,
                    absl::Span<const int64_t> symbols);

// How many tiles there are along these axes.
Expr CountTiles(const Section& section, const Tiling& tiling, uint64_t axes);

// Whether positions can collide in a way that needs all of them on one core.
bool IsSerial(const Section& section, const Context& context);

bool HasStage(const Section& section, Stage::Kind kind);

}  // namespace crossfuse::tile
