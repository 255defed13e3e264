// The dialect of OpenCL C 1.2, which several drivers take. Floats are not contracted unless the
// compiler is given -DXF_CONTRACT, as it should be for fast numerics.
#pragma once

#include "crossfuse/codegen/simt/dialect.h"

namespace crossfuse::simt {

// What a device has beyond the core language.
struct OpenClFeatures {
  enum class Shuffles {
    kNone,     // They are emulated: see kExchangeBytes.
    kKhronos,  // cl_khr_subgroup_shuffle. The compiler's sub-groups must be a multiple of ours.
    kIntel,    // cl_intel_subgroups and cl_intel_required_subgroup_size.
  };

  bool f16 = false;
  bool f64 = false;
  bool atomics64 = false;
  // The compiler is told to round f32 division and square roots correctly.
  bool rounded_division = false;
  Shuffles shuffles = Shuffles::kNone;
};

// `subgroup_width` is at most 32.
Dialect OpenClC(const OpenClFeatures& features, int subgroup_width);

}  // namespace crossfuse::simt
