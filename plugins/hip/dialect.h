// HIP C++ that needs no header, and is the same for every architecture but for its matrix units.
#pragma once

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "crossfuse/codegen/simt/dialect.h"
#include "crossfuse/codegen/simt/matrix_unit.h"

namespace crossfuse::hip {

simt::Dialect HipDialect();
absl::Span<const simt::MatrixUnit> MatrixUnits(absl::string_view architecture);

}  // namespace crossfuse::hip
