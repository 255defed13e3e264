// What the scheduler and the compiler need to know of a GPU.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "crossfuse/codegen/simt/program.h"

namespace crossfuse::hip {

// As text, "gfx942,units=304,shared=65536".
struct Target {
  std::string architecture;
  simt::DeviceProperties properties;
};

// The width that hiprtc compiles for: 64 up to gfx9xx, and 32 from gfx10xx on.
inline int WaveWidth(absl::string_view architecture) { return architecture.size() <= 6 ? 64 : 32; }

}  // namespace crossfuse::hip
