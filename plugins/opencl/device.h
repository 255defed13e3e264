// One OpenCL device: its memory, its queue, and the kernels that its driver builds.
#pragma once

#include <memory>

#include "crossfuse/device_api/plugin.h"
#include "driver.h"

namespace crossfuse::opencl {

absl::StatusOr<std::unique_ptr<plugin::Device>> OpenDevice(const Driver& cl, int index);

}  // namespace crossfuse::opencl
