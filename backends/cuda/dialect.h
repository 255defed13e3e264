// CUDA C++ that needs no header.
#pragma once

#include "crossfuse/codegen/simt/dialect.h"

namespace crossfuse::cuda {

simt::Dialect CudaDialect(int architecture);

}  // namespace crossfuse::cuda
