// One GPU. HIP has no contexts, so its memory and streams are those of PyTorch too.
#pragma once

#include <memory>

#include "crossfuse/device_api/plugin.h"
#include "driver.h"

namespace crossfuse::hip {

// Takes nothing on the GPU until it is first used.
absl::StatusOr<std::unique_ptr<plugin::Device>> OpenDevice(const Driver& driver, int index);

// The most that a kernel's parameters may take.
inline constexpr int kMaxParameterBytes = 4096;

}  // namespace crossfuse::hip
