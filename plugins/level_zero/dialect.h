// OpenCL C 1.2, with Intel's sub-groups.
#pragma once

#include "crossfuse/codegen/simt/dialect.h"
#include "target.h"

namespace crossfuse::level_zero {

simt::Dialect OpenClDialect(const Target& target);

}  // namespace crossfuse::level_zero
