// What select and compile know of an NPU.
#pragma once

#include <string>

#include "crossfuse/codegen/tile/program.h"

namespace crossfuse::ascend {

inline constexpr char kArchitecture[] = "dav-2201";  // The 910B and 910C.
// Each vector core's unified buffer. AscendCL has no call that tells it.
inline constexpr int kBufferBytes = 192 * 1024;

// Such as "dav-2201,cores=48,buffer=196608", where the numbers may be left out.
std::string TargetText(int64_t cores);
absl::StatusOr<tile::DeviceProperties> ParseTarget(absl::string_view text);

const tile::Dialect& Dialect();

}  // namespace crossfuse::ascend
