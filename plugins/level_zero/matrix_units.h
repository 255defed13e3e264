// XMX, as in Khronos's specification of cl_intel_subgroup_matrix_multiply_accumulate.
#pragma once

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "crossfuse/codegen/simt/matrix_unit.h"

namespace crossfuse::level_zero {

// The width must be the narrowest that the GPU has.
absl::Span<const simt::MatrixUnit> MatrixUnits(int subgroup_width);

// Whether a module calls any of them.
bool UsesMatrixUnits(absl::string_view spirv);

}  // namespace crossfuse::level_zero
