// What the scheduler and the compiler need to know of a GPU.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "crossfuse/codegen/simt/program.h"

namespace crossfuse::level_zero {

// What every device gives as its architecture, since its driver makes the machine code.
inline constexpr absl::string_view kPortable = "spirv";

// As text, "spirv,units=64,shared=131072,subgroup=16,threads=1024,floats=64,parameters=2048",
// and then ",xmx=1" if it has those units.
struct Target {
  std::string architecture;  // kPortable, or a GPU as ocloc names it, such as "pvc".
  simt::DeviceProperties properties;
  int float_bits = 32;  // Of the widest float.
  int parameter_bytes = 2048;
};

}  // namespace crossfuse::level_zero
