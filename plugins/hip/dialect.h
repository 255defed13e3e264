// HIP C++ that needs no header, and is the same for every architecture and wave width.
#pragma once

#include "crossfuse/codegen/simt/dialect.h"

namespace crossfuse::hip {

simt::Dialect HipDialect();

}  // namespace crossfuse::hip
