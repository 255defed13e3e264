// One GPU, in a context of the plugin's own.
#pragma once

#include <memory>

#include "crossfuse/device_api/plugin.h"
#include "driver.h"

namespace crossfuse::level_zero {

// Takes nothing on the GPU until it is first used.
absl::StatusOr<std::unique_ptr<plugin::Device>> OpenDevice(const Driver& ze, int index);

}  // namespace crossfuse::level_zero
