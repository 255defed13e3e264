// Launches that the device's library runs, through the ABI's library extension.
#pragma once

#include "crossfuse/device_api/kernel.h"
#include "crossfuse/tensor.h"
#include "runtime/prepared_launch.h"

namespace crossfuse {

// `matrices` are the layouts of a, b and c, with offsets in elements from buffers that have these
// alignments. Unimplemented if the device has no library that takes them.
absl::StatusOr<Executable> LoadMatmul(Device& device, absl::Span<const Tensor> matrices,
                                      const Alignments& alignments, const Numerics& numerics);

}  // namespace crossfuse
