// An NPU, through AscendCL.
#pragma once

#include <memory>

#include "crossfuse/codegen/vendor_library.h"
#include "crossfuse/device_api/plugin.h"

namespace crossfuse::ascend {

// One of CANN's libraries: the copy that the process already has, or else the toolkit's.
absl::StatusOr<VendorLibrary> OpenCannLibrary(const char* name);

absl::StatusOr<int> CountDevices();
absl::StatusOr<std::unique_ptr<plugin::Device>> OpenDevice(int index);

}  // namespace crossfuse::ascend
