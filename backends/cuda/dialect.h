// CUDA C++ that needs no header.
#pragma once

#include "crossfuse/codegen/simt/dialect.h"
#include "crossfuse/codegen/simt/matrix_unit.h"

namespace crossfuse::cuda {

simt::Dialect CudaDialect(int architecture);
// Its tensor cores. Those before sm_80 are not used.
absl::Span<const simt::MatrixUnit> MatrixUnits(int architecture);

}  // namespace crossfuse::cuda
