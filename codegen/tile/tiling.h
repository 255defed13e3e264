// The choices that depend on a call's sizes.
#pragma once

#include "absl/types/span.h"
#include "tile/phase.h"

namespace crossfuse::tile {

// The tiles may still be too large if even the smallest are.
Tiling ChooseTiling(const Phase& phase, const Context& context, absl::Span<const int64_t> symbols);

// How many cores should share each row.
int ChooseParts(const Section& section, const Context& context, absl::Span<const int64_t> symbols);

// Whether column stages can run in the same pass as the rows, which must then stay in the
// scratchpad.
bool CanFuseColumns(const Section& section, const Context& context,
                    absl::Span<const int64_t> symbols);

// What a line's length must be a multiple of, so that it is aligned in every type that is moved.
int LaneMultiple(const Section& section, const Context& context);

}  // namespace crossfuse::tile
