// Rewrites that leave the scheduler fewer cases.
#pragma once

#include "crossfuse/device_api/kernel.h"

namespace crossfuse::cpu {

// The same kernel, in which
//   - no stage is a moments stage,
//   - a section with a single row has no column stages or column stores,
//   - a section has inner axes exactly if it has stages, row stores or column stores,
//   - a map that writes along a very short last axis has that merged into the one before, and
//   - every section has an axis.
Kernel Normalize(Kernel kernel);

}  // namespace crossfuse::cpu
