// cuBLASLt 12 or 13, opened at run time.
#pragma once

#include "crossfuse/codegen/blas_lt.h"

namespace crossfuse::cuda {

// Opens the library on the first call. Unimplemented if no installed release suits this GPU and
// the driver.
absl::StatusOr<const BlasLt*> GetCublasLt(int architecture);

}  // namespace crossfuse::cuda
