// An NPU, through AscendCL.
#pragma once

#include <memory>
#include <string>

#include "crossfuse/codegen/vendor_library.h"
#include "crossfuse/device_api/plugin.h"

namespace crossfuse::ascend {

inline constexpr char kArchitecture[] = "dav-2201";  // The 910B and 910C.
// Each vector core's unified buffer. AscendCL has no call that tells it.
inline constexpr int kBufferBytes = 192 * 1024;
inline constexpr int kMaxArguments = 64;  // More buffers would leave each only a tiny tile.

std::string TargetText(int64_t cores);

// One of CANN's libraries: the copy that the process already has, or else the toolkit's.
absl::StatusOr<VendorLibrary> OpenCannLibrary(const char* name);

absl::StatusOr<int> CountDevices();
absl::StatusOr<std::unique_ptr<plugin::Device>> OpenDevice(int index);

}  // namespace crossfuse::ascend
