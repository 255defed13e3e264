// OpenCL C 1.2, with Intel's sub-groups.
#pragma once

#include "crossfuse/codegen/simt/dialect.h"

namespace crossfuse::level_zero {

simt::Dialect OpenClDialect(int subgroup_width);

}  // namespace crossfuse::level_zero
