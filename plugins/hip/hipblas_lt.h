// hipBLASLt of ROCm 6 or 7, opened at run time.
#pragma once

#include "crossfuse/codegen/blas_lt.h"
#include "driver.h"

namespace crossfuse::hip {

// Opens the library on the first call. Unimplemented if the runtime's release has none.
absl::StatusOr<const BlasLt*> GetHipblasLt(const Driver& driver);

}  // namespace crossfuse::hip
