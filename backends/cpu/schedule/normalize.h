// Rewrites that leave the scheduler and the emitter fewer cases.
#pragma once

#include "crossfuse/device_api/kernel.h"

namespace crossfuse::cpu {

// The same kernel, in which
//   - no stage is a moments stage, and nothing is dead,
//   - a section with a single row has no column stages or column stores,
//   - a section has inner axes exactly if it has stages, row stores or column stores,
//   - a very short last parallel axis is merged into the one before, and
//   - every section has an axis.
// With `keep_axes` none is merged, so each keeps its number.
Kernel Normalize(Kernel kernel, bool keep_axes = false);

}  // namespace crossfuse::cpu
