// What select and compile know of an NPU.
#pragma once

#include <string>

#include "crossfuse/codegen/tile/program.h"

namespace crossfuse::ascend {

inline constexpr char kArchitecture[] = "dav-2201";  // The 910B and 910C.

// Such as "dav-2201,cores=48,buffer=196608", where the numbers may be left out.
std::string TargetText(int64_t cores, int64_t buffer_bytes);
absl::StatusOr<tile::DeviceProperties> ParseTarget(absl::string_view text);

const tile::Dialect& Dialect();

}  // namespace crossfuse::ascend
