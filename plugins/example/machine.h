// The example's "hardware": it executes a kernel description as it stands, one instruction at a
// time. A real device has a compiler and a driver in its place.
#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "crossfuse/device_api/kernel.h"
#include "crossfuse/xf_plugin.h"

namespace crossfuse_example {

// Returns the faults that it met, as the bits of crossfuse::plugin::FaultStatus.
uint32_t Run(const crossfuse::Kernel& kernel, absl::Span<const int64_t> symbols,
             const xf_pointer* buffers, const uint64_t* scalars);

inline char* Address(xf_pointer pointer) {
  return static_cast<char*>(pointer.base) + pointer.offset;
}

}  // namespace crossfuse_example
